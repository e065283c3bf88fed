"""Races lmkiln's classifier, given only a budget, against the Trainer, frozen features and SetFit.

Stock transformers judges each saved model on the test rows, which lmkiln never sees. Every result is added to the
results file, and one that is already there is not run again, so a race can be run in parts.
"""

import argparse
import csv
import io
import json
import random
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import classifier_peers as peers
from common import LMKILN, hardware, measure, read_file, read_lines

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"


@dataclass
class Race:
    folder: str
    test: str
    columns: tuple  # The texts, and then the label.
    base: str
    peer: str
    rate: float  # The peer's, the best of those that were tried for 240 s.
    batch: int
    share: float  # Of the peer's time, in which lmkiln is to match it.
    per_class: int | None = None


RACES = {
    "banking77": Race("banking77", "test", ("text", "category"), MINILM, "trainer", 4e-4, 32, 1 / 10),
    "few": Race("banking77", "test", ("text", "category"), MINILM, "setfit", 2e-5, 16, 1 / 5, per_class=8),
    "sst2": Race("glue/SST-2", "dev", ("sentence", "label"), DISTILBERT, "trainer", 1e-4, 32, 1 / 3),
    "mrpc": Race("glue/MRPC", "dev", ("#1 String", "#2 String", "Quality"), DISTILBERT, "trainer", 1e-4, 16, 1 / 3),
}


def read_rows(data, race, name):
    path = next((data / race.folder).glob(f"{name}.?sv*"))
    dialect = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if ".tsv" in path.name else {}
    table = csv.DictReader(io.StringIO(read_file(path)), **dialect)
    return [tuple(row[column] for column in race.columns) for row in table]


def a_few_of_each(rows, count, seed):
    by_class = defaultdict(list)
    for row in rows:
        by_class[row[-1]].append(row)
    chooser = random.Random(seed)
    return [row for members in by_class.values() for row in chooser.sample(members, count)]


def run_lmkiln(base, train, test, work, seconds, seed):
    header = ["text", "label"] if len(train[0]) == 2 else ["sentence1", "sentence2", "label"]
    with (work / "train.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *train])
    options = ["--base", base, "--budget", f"{seconds:g}s", "--seed", seed, "--out", work / "run", "--json"]
    summary = json.loads(measure([*LMKILN, "train", "classify", work / "train.csv", *options], work / "output").stdout)
    accuracy = peers.judge(work / "run" / "model", test)
    return {"accuracy": accuracy, "steps": summary["steps"], "took": summary["train_seconds"]}


def run(entry, data, bf16):
    race = RACES[entry["race"]]
    train = read_rows(data, race, "train")
    test = read_rows(data, race, race.test)
    if race.per_class:
        train = a_few_of_each(train, race.per_class, entry["seed"])
    if entry["runner"] == "frozen":
        return {"by_seconds": peers.frozen(entry["base"], train, test, entry["seconds"])}
    with tempfile.TemporaryDirectory() as scratch:
        job = (entry["base"], train, test, Path(scratch), entry["seconds"], entry["seed"])
        if entry["runner"] == "lmkiln":
            return run_lmkiln(*job)
        if entry["runner"] == "setfit":
            return peers.setfit(*job, entry["rate"], race.batch, bf16)
        return peers.trainer(*job, entry["rate"], race.batch, bf16)


def entries(arguments):
    for name in arguments.races:
        race = RACES[name]
        for seed in arguments.seeds:
            common = {"race": name, "base": arguments.base or race.base, "seed": seed}
            if "peer" in arguments.runners:
                for rate in arguments.rates or [race.rate]:
                    yield {**common, "runner": race.peer, "seconds": arguments.peer_seconds, "rate": rate}
            budgets = arguments.seconds or [round(arguments.peer_seconds * race.share, 1)]
            # The frozen peer draws nothing at random but the few examples.
            if "frozen" in arguments.runners and (race.per_class or seed == arguments.seeds[0]):
                yield {**common, "runner": "frozen", "seconds": budgets}
            if "lmkiln" in arguments.runners:
                yield from ({**common, "runner": "lmkiln", "seconds": seconds} for seconds in budgets)


def print_medians(results):
    groups = defaultdict(list)
    for result in results:
        race = (result["race"], result["base"])
        if "accuracy" in result:
            runner = f"{result['runner']} {result.get('rate', '')}"
            groups[*race, runner, result["seconds"]].append(result["accuracy"])
        for seconds, scores in result.get("by_seconds", {}).items():
            for pooling in ("first_token", "mean"):
                groups[*race, f"frozen {pooling}", float(seconds)].append(scores[pooling])
    for (race, base, runner, seconds), values in sorted(groups.items()):
        each = " ".join(f"{value:.1%}" for value in values)
        median = statistics.median(values)
        print(f"{race:10} {base.split('/')[-1]:24} {runner:19} {seconds:4.0f} s  {median:.1%}  ({each})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds banking77, glue/SST-2 and glue/MRPC")
    parser.add_argument("results", type=Path, help="a JSON Lines file")
    parser.add_argument("--races", nargs="+", choices=list(RACES), default=list(RACES))
    parser.add_argument(
        "--runners", nargs="+", choices=["peer", "frozen", "lmkiln"], default=["peer", "frozen", "lmkiln"]
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--seconds", nargs="+", type=float, help="lmkiln's budgets; by default the race's target")
    parser.add_argument("--peer-seconds", type=float, default=240.0)
    parser.add_argument("--rates", nargs="+", type=float, help="learning rates to try for the peer")
    parser.add_argument("--bf16", action="store_true", help="for the peers, on a CPU that has instructions for it")
    parser.add_argument("--base", help="another encoder")
    arguments = parser.parse_args()
    print(hardware(), flush=True)

    arguments.results.touch()
    results = [json.loads(line) for line in read_lines(arguments.results) if line]
    for entry in entries(arguments):
        if any(entry.items() <= result.items() for result in results):
            continue
        results.append(entry | run(entry, arguments.data, arguments.bf16))
        with arguments.results.open("a", encoding="utf-8") as file:
            print(json.dumps(results[-1]), file=file)
    print_medians(results)


if __name__ == "__main__":
    main()
