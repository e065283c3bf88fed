"""How much of its meaning a simplification keeps, by an entailment model. Deleting raises SARI, and lowers this.

python benchmarks/meaning.py asset.test.orig outputs.txt
"""

import argparse
from statistics import fmean

from common import read_lines
from transformers import pipeline

JUDGE = "facebook/bart-large-mnli"


def meaning(sources, outputs):
    """Returns the mean probability that a source entails its output (`faithful`), and the reverse (`complete`)."""
    judge = pipeline("text-classification", JUDGE, top_k=None)

    def entailed(premises, hypotheses):
        pairs = [{"text": a, "text_pair": b} for a, b in zip(premises, hypotheses, strict=True)]
        found = judge(pairs, batch_size=8, truncation=True)
        return round(fmean(x["score"] for labels in found for x in labels if x["label"] == "entailment"), 3)

    return {"faithful": entailed(sources, outputs), "complete": entailed(outputs, sources)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources")
    parser.add_argument("outputs")
    arguments = parser.parse_args()
    print(meaning(read_lines(arguments.sources), read_lines(arguments.outputs)))
