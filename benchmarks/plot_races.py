"""Plots training loss against time for each race in a file that race.py wrote with --results."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from common import read_lines

TITLES = {"causal": "Decoder", "masked": "Encoder", "seq2seq": "Translation"}
COLOURS = {"lmkiln": "#c2410c", "Trainer": "#2563eb"}


def draw(axes, entries):
    for entry in entries:
        name, spans = entry["name"].split()[0], np.array_split(np.array(entry["curve"]), min(40, len(entry["curve"])))
        label = name if name not in axes.get_legend_handles_labels()[1] else None
        axes.plot(*np.array([span.mean(0) for span in spans]).T, color=COLOURS[name], linewidth=1.2, label=label)
    axes.set_xlim(left=0)
    axes.set_xlabel("Seconds")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    races = defaultdict(list)
    for entry in map(json.loads, read_lines(arguments.results)):
        races[entry["long"], entry["task"]].append(entry)
    rows = sorted({is_long for is_long, _ in races})
    size = (11, 3.2 * len(rows))
    figure, grid = plt.subplots(len(rows), len(TITLES), figsize=size, squeeze=False, layout="constrained")
    for (is_long, task), entries in races.items():
        axes = grid[rows.index(is_long), list(TITLES).index(task)]
        axes.set_title(TITLES[task] + ", long" * is_long)
        draw(axes, entries)
    figure.supylabel("Training loss, in bits per byte", fontsize="medium")
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
