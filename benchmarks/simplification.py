"""Trains a simplifier, tunes it on ASSET's validation set, and then scores it once on ASSET's test set."""

import argparse
import json
from pathlib import Path

from common import hardware, read_lines

import lmkiln


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="a folder with train.complex and train.simple, gzipped or not")
    parser.add_argument("asset", type=Path)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--budget", default="30min")
    parser.add_argument("--base")
    parser.add_argument("--no-test", action="store_true", help="for choosing between settings")
    arguments = parser.parse_args()
    print(hardware(), flush=True)

    def asset(split):
        return arguments.asset / f"asset.{split}.orig", sorted(arguments.asset.glob(f"asset.{split}.simp.*"))

    source, target = (next(arguments.pairs.glob(f"train.{side}*")) for side in ("complex", "simple"))
    data = {"source": source, "target": target, "language": "en", "data": {"detokenize": True}}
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
    for number in range(0, len(sources), 30):
        print(f"  {sources[number]}\n  > {read_lines(outputs)[number]}")
    sources = sources[::3]
    for wanted in (0.5, 0.75, 1.0):
        found = lmkiln.generate(arguments.out, sources, control={"length": wanted})
        ratio = sum(len(output) / len(line) for output, line in zip(found, sources, strict=True)) / len(sources)
        print(f"length {wanted}: {ratio:.3f}", flush=True)


if __name__ == "__main__":
    main()
