"""Mines a corpus of one sentence a document, in which a tenth of the sentences are the sides of known pairs.

The rest are lone sides of the other pairs, and then sentences from books.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import sentencex
from common import LMKILN, hardware, measure, read_folder, read_lines
from rapidfuzz.distance import Levenshtein

from lmkiln.tasks.seq2seq.treebank import detokenize


def corpus(pairs_folder, books, size):
    sides = (map(detokenize, read_lines(next(pairs_folder.glob(f"train.{side}*")))) for side in ("complex", "simple"))
    pairs = list(dict(zip(*sides, strict=True)).items())
    random.Random(0).shuffle(pairs)

    def is_one_sentence(text):
        return 30 <= len(text) <= 300 and len(sentencex.segment("en", text)) == 1

    def is_paraphrase(pair):
        shorter, longer = sorted((side.lower().rstrip(".") for side in pair), key=len)
        return shorter not in longer and Levenshtein.normalized_distance(shorter, longer) >= 0.2

    hidden = [pair for pair in pairs if all(map(is_one_sentence, pair)) and is_paraphrase(pair)][: size // 20]
    lines = dict.fromkeys(side for pair in hidden for side in pair)
    lone = [
        source for source, target in pairs if source not in lines and target not in lines and is_one_sentence(source)
    ]
    lines |= dict.fromkeys(lone[: size * 3 // 10])
    paragraphs = (" ".join(each.split()) for book in read_folder(books) for each in book.split("\n\n"))
    prose = (each.strip() for paragraph in paragraphs for each in sentencex.segment("en", paragraph))
    while len(lines) < size:
        if is_one_sentence(line := next(prose)):
            lines[line] = None
    return random.Random(0).sample(list(lines), size), set(map(frozenset, hidden))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="a folder with train.complex and train.simple")
    parser.add_argument("books", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    for size in arguments.sizes:
        lines, hidden = corpus(arguments.pairs, arguments.books, size)
        with tempfile.TemporaryDirectory() as scratch:
            work = Path(scratch)
            (work / "text.txt").write_text("\n".join(lines), encoding="utf-8")
            command = [*LMKILN, "mine", work / "text.txt", "--data.documents", "line", "--language", "en", "--json"]
            # The second finds the vectors in the cache, and has too little memory for them.
            for options in ([], ["--memory", 100 * size]):
                ran = measure([*command, *options, "--out", work / "pairs"], work / "output", LMKILN_CACHE=str(work))
                found = {
                    frozenset([pair["complex"], pair["simple"]]) for pair in map(json.loads, read_lines(work / "pairs"))
                }
                print(
                    f"{size:,} sentences, {json.loads(ran.stdout)['index']}: {ran.seconds:.0f} s, "
                    f"{ran.peak_bytes / 1e9:.2f} GB, "
                    f"{len(found):,} pairs, precision {len(found & hidden) / len(found):.1%}, "
                    f"recall {len(found & hidden) / len(hidden):.1%}",
                    flush=True,
                )
            for pair in sorted(map(sorted, found - hidden))[:: len(found - hidden) // 6 + 1]:
                print("  Not among the known:", " | ".join(pair))


if __name__ == "__main__":
    main()
