"""Races `lmkiln train embed`, given only a budget, against sentence-transformers' trainer and the untrained base.

sentence-transformers loads each saved model, and pytrec_eval judges its search of the corpus for the test questions,
which neither trainer sees. The peer's clock covers only its steps. Every result is added to the results file, and one
that is already there is not run again, so a race can be run in parts.
"""

import argparse
import json
import random
import shlex
import statistics
import tempfile
from pathlib import Path

import datasets
import pytrec_eval
import torch
from common import LMKILN, hardware, measure, read_lines
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from trainer_peer import TimedSchedule

MEASURES = ("ndcg_cut_10", "recip_rank", "recall_1", "recall_10")


def file_of(data, name):
    return next(data.glob(f"{name}.jsonl*"))


def read_rows(data, name):
    return list(map(json.loads, read_lines(file_of(data, name))))


def judge(place, data, questions, passages):
    """Returns the means over the first `questions`, which search their own passages and others up to `passages`."""
    test = read_rows(data, "test")[:questions]
    corpus = read_rows(data, "corpus")
    right = {row["passage_id"] for row in test}
    random.Random(0).shuffle(corpus)
    corpus = sorted(corpus, key=lambda row: row["id"] not in right)[: passages and max(passages, len(right))]

    model = SentenceTransformer(str(place))
    queries = model.encode_query([row["question"] for row in test])
    best = model.similarity(queries, model.encode_document([row["text"] for row in corpus])).topk(10)
    found = {
        str(number): {str(corpus[index]["id"]): value for index, value in zip(indices, values, strict=True)}
        for number, (indices, values) in enumerate(zip(best.indices.tolist(), best.values.tolist(), strict=True))
    }
    relevance = {str(number): {str(row["passage_id"]): 1} for number, row in enumerate(test)}
    scores = pytrec_eval.RelevanceEvaluator(relevance, {"ndcg_cut.10", "recip_rank", "recall.1,10"}).evaluate(found)
    return {name: statistics.mean(each[name] for each in scores.values()) for name in MEASURES}


def train_peer(entry, data, work):
    """Trains with in-batch negatives, in batches with no repeated text, as sentence-transformers' manual does."""
    pairs = [{"anchor": row["question"], "positive": row["passage"]} for row in read_rows(data, "train")]
    model = SentenceTransformer(entry["base"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=entry["rate"], weight_decay=0.0, fused=True)
    schedule = TimedSchedule(entry["seconds"])
    settings = SentenceTransformerTrainingArguments(
        output_dir=str(work),
        max_steps=10**8,
        per_device_train_batch_size=entry["batch"],
        batch_sampler="no_duplicates",
        use_cpu=model.device.type == "cpu",
        bf16=entry["bf16"],
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=entry["seed"],
    )
    trainer = SentenceTransformerTrainer(
        model=model,
        args=settings,
        train_dataset=datasets.Dataset.from_list(pairs),
        loss=MultipleNegativesRankingLoss(model),
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, schedule.factor)),
        callbacks=[schedule],
    )
    trainer.train()
    model.save(str(work / "model"), create_model_card=False)
    return {"steps": trainer.state.global_step}


def train_lmkiln(entry, data, work):
    options = ["--base", entry["base"], "--budget", f"{entry['seconds']:g}s", "--seed", entry["seed"]]
    command = [*LMKILN, "train", "embed", file_of(data, "train"), *options, *shlex.split(entry["options"])]
    summary = json.loads(measure([*command, "--out", work, "--json"], work.with_name("output")).stdout)
    return {"steps": summary["steps"], "took": summary["train_seconds"]}


def run(entry, data):
    sizes = (entry["questions"], entry["passages"])
    if entry["runner"] == "base":
        return judge(entry["base"], data, *sizes)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch) / "run"
        trained = (train_peer if entry["runner"] == "peer" else train_lmkiln)(entry, data, work)
        return trained | judge(work / "model", data, *sizes)


def entries(arguments):
    common = {"base": arguments.base, "questions": arguments.questions, "passages": arguments.passages}
    if "base" in arguments.runners:
        yield {**common, "runner": "base"}
    for seed in arguments.seeds:
        if "peer" in arguments.runners:
            peer = {**common, "runner": "peer", "seed": seed, "seconds": arguments.peer_seconds}
            peer["bf16"] = arguments.bf16
            yield from ({**peer, "rate": rate, "batch": arguments.batch} for rate in arguments.rates)
        if "lmkiln" in arguments.runners:
            ours = {**common, "runner": "lmkiln", "seed": seed, "options": arguments.options}
            yield from ({**ours, "seconds": seconds} for seconds in arguments.seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="SleepQA's folder, with train, test and corpus as JSON Lines")
    parser.add_argument("results", type=Path, help="a JSON Lines file")
    parser.add_argument("--runners", nargs="+", choices=["base", "peer", "lmkiln"], default=["base", "peer", "lmkiln"])
    parser.add_argument("--base", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--seconds", nargs="+", type=float, default=[80.0], help="lmkiln's budgets")
    parser.add_argument("--options", default="", help="further options for lmkiln, to try another choice than its own")
    parser.add_argument("--peer-seconds", type=float, default=240.0)
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-4], help="learning rates to try for the peer")
    parser.add_argument("--batch", type=int, default=32, help="the peer's pairs in a step")
    parser.add_argument("--bf16", action="store_true", help="for the peer, on a CPU that has instructions for it")
    parser.add_argument("--questions", type=int, help="judge on only so many, which is quicker")
    parser.add_argument("--passages", type=int, help="search only so many, which is quicker and easier")
    arguments = parser.parse_args()
    print(hardware(), flush=True)

    arguments.results.touch()
    results = [json.loads(line) for line in read_lines(arguments.results) if line]
    for entry in entries(arguments):
        result = next((result for result in results if entry.items() <= result.items()), None)
        if result is None:
            result = entry | run(entry, arguments.data)
            with arguments.results.open("a", encoding="utf-8") as file:
                print(json.dumps(result), file=file)
        shown = ("runner", "seconds", "seed", "rate", "options", "steps")
        about = ", ".join(f"{name} {result[name]}" for name in shown if result.get(name, "") != "")
        print("  ".join(f"{name} {result[name]:.4f}" for name in MEASURES), about, sep="  ", flush=True)


if __name__ == "__main__":
    main()
