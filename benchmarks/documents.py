"""Finds what share of each document's expected words lmkiln reads, and how many of those come in the expected order.

python benchmarks/documents.py FOLDER

FOLDER holds the documents, and in expected/ the text of each as NAME.EXT.md, as docling's test data does.
"""

import argparse
import html
import re
import unicodedata
from collections import Counter
from itertools import pairwise
from pathlib import Path

import lmkiln


def words(text):
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold())


def without_markup(markdown):
    """Removes the marks for pictures and the addresses of links, which are not a document's words."""
    return html.unescape(re.sub(r"<!--.*?-->|(?<=\])\([^)\s]*\)", " ", markdown))


def shared(wanted, found):
    return (Counter(wanted) & Counter(found)).total()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    totals = Counter()
    for expected in sorted((folder / "expected").glob("*.md")):
        (document,) = folder.glob(f"{expected.stem}*")
        wanted = words(without_markup(expected.read_text(encoding="utf-8")))
        found = words("".join(record["text"] for record in lmkiln.records(document)))
        counts = Counter(wanted=len(wanted), read=len(found), found=shared(wanted, found))
        counts["pairs"] = shared(pairwise(wanted), pairwise(found))
        show(document.name, counts)
        totals += counts
    show("All", totals)


def show(name, counts):
    found, pairs, read = (counts[each] / counts["wanted"] for each in ("found", "pairs", "read"))
    print(f"{name:<34}{counts['wanted']:>7,} words, {found:>6.1%} found, {pairs:>6.1%} of pairs, {read:.2f} as many")


if __name__ == "__main__":
    main()
