"""Races lmkiln, given only a budget, against TRL and the Trainer at tuning a published decoder on conversations.

Stock transformers judges each model by its loss on the replies of test conversations, which lmkiln never sees. Every
result is added to the results file, and one that is already there is not run again, so a race can be run in parts.
"""

import argparse
import itertools
import json
import shlex
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import transformers
import tuning_peers as peers
from common import LMKILN, hardware, measure, metrics_of, read_lines

PEER_RATES = {"lora": 1e-3, "full": 2e-4}  # Try others with --rates.
PEER_ROWS = {"dolly": 2, "multi30k": 4}


def read_pairs(data, race, is_test):
    """Returns prompts and their replies."""

    def lines(name):
        return read_lines(next((data / race).glob(f"{name}*")))

    if race == "multi30k":
        name = "test_2016_flickr" if is_test else "train"
        return list(zip(lines(f"{name}.en"), lines(f"{name}.de"), strict=True))
    rows = map(json.loads, lines("test.jsonl" if is_test else "train.jsonl"))
    return [(f"{row['instruction']}\n\n{row['context']}".strip(), row["response"]) for row in rows]


def run_lmkiln(entry, pairs, work):
    """Its speed is taken from the end of its first step to the end of its last, with all that comes between."""
    turns = ([("user", prompt), ("assistant", reply)] for prompt, reply in pairs)
    rows = ({"messages": [{"role": role, "content": text} for role, text in each]} for each in turns)
    (work / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    options = ["--base", entry["base"], "--budget", f"{entry['seconds']:g}s", "--seed", entry["seed"]]
    options += ["--out", work / "run", "--json", *shlex.split(entry["options"])]
    if entry["mode"] == "lora":
        options += ["--lora.rank", peers.RANK]
    summary = json.loads(measure([*LMKILN, "train", "chat", work / "chats.jsonl", *options], work / "output").stdout)
    steps = [row for row in metrics_of(work / "run") if "loss" in row]
    seconds = steps[-1]["seconds"] - steps[0]["seconds"]
    speed = (steps[-1]["tokens"] - steps[0]["tokens"]) / seconds if seconds else 0.0
    figures = {"steps": summary["steps"], "tokens": summary["tokens"], "took": summary["train_seconds"], "speed": speed}
    return transformers.AutoModelForCausalLM.from_pretrained(work / "run" / "model"), figures


def run(entry, data):
    tokenizer = transformers.AutoTokenizer.from_pretrained(entry["base"])
    train = read_pairs(data, entry["race"], is_test=False)[: entry["limit"]]
    test = read_pairs(data, entry["race"], is_test=True)
    with tempfile.TemporaryDirectory() as scratch:
        if entry["runner"] == "untuned":
            model, figures = transformers.AutoModelForCausalLM.from_pretrained(entry["base"]), {}
        elif entry["runner"] == "lmkiln":
            model, figures = run_lmkiln(entry, train, Path(scratch))
        else:
            model, figures = peers.train(entry, tokenizer, train, Path(scratch))
        figures["loss"] = peers.judge(model, tokenizer, test[: entry["judged"]])
        if entry["replies"]:
            figures |= peers.judge_replies(model, tokenizer, test[: entry["replies"]])
    return figures


def entries(arguments):
    shared = {name: getattr(arguments, name) for name in ("base", "limit", "judged", "replies")}
    for race, runner in itertools.product(arguments.races, arguments.runners):
        if runner == "untuned":
            yield {"race": race, "runner": runner, **shared}
            continue
        for mode, seed in itertools.product(arguments.modes, arguments.seeds):
            common = {"race": race, "mode": mode, "runner": runner, "seed": seed, **shared}
            if runner == "lmkiln":
                for seconds in arguments.seconds or [round(arguments.peer_seconds / 3, 1)]:
                    yield {**common, "seconds": seconds, "options": arguments.options}
                continue
            tried = itertools.product(arguments.rates or [PEER_RATES[mode]], arguments.rows or [PEER_ROWS[race]])
            for rate, rows in tried:
                yield {**common, "seconds": arguments.peer_seconds, "rate": rate, "rows": rows, "bf16": arguments.bf16}


def print_medians(results):
    groups = defaultdict(list)
    for result in results:
        settings = [f"{name} {result[name]}" for name in ("seconds", "rate", "rows", "bf16") if result.get(name)]
        label = " ".join([result["runner"], *settings, result.get("options", "")])
        groups[result["race"], result["judged"], result.get("mode", ""), label].append(result)
    for (race, _, mode, label), members in sorted(groups.items()):
        forms = {"loss": ".3f", "speed": ".0f", "steps": ".0f", "took": ".0f", "stopped": ".0%", "chrf": ".1f"}
        medians = (
            f"{name} {statistics.median(member[name] for member in members):{form}}"
            for name, form in forms.items()
            if all(name in member for member in members)
        )
        print(f"{race:9}{mode:5}{label:44}", *medians, f"({len(members)} runs)", sep="  ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    runners = ["untuned", "trainer", "trl", "lmkiln"]
    parser.add_argument("data", type=Path, help="a folder that holds dolly and multi30k")
    parser.add_argument("results", type=Path, help="a JSON Lines file")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--races", nargs="+", choices=list(PEER_ROWS), default=list(PEER_ROWS))
    parser.add_argument("--modes", nargs="+", choices=list(PEER_RATES), default=list(PEER_RATES))
    parser.add_argument("--runners", nargs="+", choices=runners, default=runners)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--seconds", nargs="+", type=float, help="lmkiln's budgets; by default a third of the peers'")
    parser.add_argument("--options", default="", help='more for lmkiln, as in --options="--freeze 0"')
    parser.add_argument("--peer-seconds", type=float, default=240.0)
    parser.add_argument("--rates", nargs="+", type=float, help="learning rates to try for the peers")
    parser.add_argument("--rows", nargs="+", type=int, help="batch sizes to try for the peers")
    parser.add_argument("--bf16", action="store_true", help="for the peers, on a CPU that has instructions for it")
    parser.add_argument("--limit", type=int, default=5000, help="training conversations; no runner gets through them")
    parser.add_argument("--judged", type=int, default=100, help="test conversations")
    parser.add_argument("--replies", type=int, default=0, help="also answer so many test prompts, and score that")
    arguments = parser.parse_args()
    print(hardware(), flush=True)

    arguments.results.touch()
    results = [json.loads(line) for line in read_lines(arguments.results) if line]
    for entry in entries(arguments):
        if any(entry.items() <= result.items() for result in results):
            continue
        results.append(entry | run(entry, arguments.data))
        with arguments.results.open("a", encoding="utf-8") as file:
            print(json.dumps(results[-1]), file=file)
    print_medians([result for result in results if result["base"] == arguments.base])


if __name__ == "__main__":
    main()
