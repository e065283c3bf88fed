"""Trains a simplifier, tunes it on ASSET's validation set, and then scores it once on ASSET's test set.

With --mine, no pair is used as a pair: the lines of both files are shuffled together, and `mine` finds its own in them.
"""

import argparse
import json
import random
import time
from pathlib import Path

from common import hardware, read_lines
from meaning import meaning

import lmkiln
from lmkiln.tasks.seq2seq.treebank import detokenize


def mined_pairs(files, asset, out):
    lines = sorted({detokenize(line) for file in files for line in read_lines(file)})
    random.Random(0).shuffle(lines)
    text = out.with_name(f"{out.name}-text.txt")
    text.write_text("\n".join(lines), encoding="utf-8")
    pairs = out.with_name(f"{out.name}-pairs.jsonl")
    started = time.perf_counter()
    excluded = sorted(asset.glob("asset.*"))
    found = lmkiln.mine(text, language="en", data={"documents": "line"}, exclude=excluded, out=pairs)
    print(f"mined {len(lines):,} lines in {time.perf_counter() - started:.0f} s:", json.dumps(found), flush=True)
    return pairs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="a folder with train.complex and train.simple, gzipped or not")
    parser.add_argument("asset", type=Path)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--budget", default="30min")
    parser.add_argument("--base")
    parser.add_argument("--least-change", type=float, default=0.15)
    parser.add_argument("--mine", action="store_true")
    parser.add_argument("--no-test", action="store_true", help="for choosing between settings")
    arguments = parser.parse_args()
    print(hardware(), flush=True)

    def asset(split):
        return arguments.asset / f"asset.{split}.orig", sorted(arguments.asset.glob(f"asset.{split}.simp.*"))

    source, target = (next(arguments.pairs.glob(f"train.{side}*")) for side in ("complex", "simple"))
    if arguments.mine:
        data = {"data": {"sources": [mined_pairs([source, target], arguments.asset, arguments.out)]}}
    else:
        reading = {"detokenize": True, "least_change": arguments.least_change}
        data = {"source": source, "target": target, "data": reading}
    data["language"] = "en"
    data["valid_source"], data["valid_references"] = asset("valid")
    data["model"] = {"dropout": 0} if arguments.base else {}  # It sees no pair twice.
    summary = lmkiln.train("simplify", **data, base=arguments.base, budget=arguments.budget, out=arguments.out)
    print(json.dumps({key: summary[key] for key in summary if key.startswith(("valid", "t", "controls"))}), flush=True)
    if arguments.no_test:
        return

    inputs, references = asset("test")
    lmkiln.generate(arguments.out, input=inputs, output=(outputs := arguments.out / "asset.test.out"))
    print("test:", json.dumps(lmkiln.score(hypotheses=outputs, sources=inputs, references=references)), flush=True)
    sources = read_lines(inputs)
    print("meaning:", json.dumps(meaning(sources, read_lines(outputs))), flush=True)
    for number in range(0, len(sources), 30):
        print(f"  {sources[number]}\n  > {read_lines(outputs)[number]}")


if __name__ == "__main__":
    main()
