"""Matches the data's classes with those of a trained classifier: one to evaluate, or a base whose head is kept."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lmkiln.hub.names import locate
from lmkiln.tasks.classify.labels import Labels, shown
from lmkiln.tasks.classify.lists import are_vectors, in_brackets, split
from lmkiln.tasks.classify.spellings import loosely, may_mean_no_label
from lmkiln.util.events import Reporter
from lmkiln.util.files import read_json

_UNNAMED = re.compile(r"LABEL_\d+")  # What transformers calls classes that were given no names.


def classes_of_base(base: str | None) -> tuple[str, ...]:
    """Returns a classifier's classes, and none for any other model. It reads the config without transformers."""
    if not base:
        return ()
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # Loading it will say what is wrong.
        config = read_json(Path(locate(base, "model")) / "config.json")
        names = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
        if len(names) > 1 and any(name.endswith("ForSequenceClassification") for name in config["architectures"]):
            return tuple(str(names[str(number)]) for number in range(len(names)))
    return ()


def matched_with_base(labels: Labels, base: tuple[str, ...], reporter: Reporter) -> Labels:
    """Returns the base model's classes in place of the data's, if each of the data's is one of them."""
    if not base:
        return labels
    theirs = replace(labels, classes=base, are_of_base=True, takes_ids=True)
    numbers = list(map(theirs.number_of, labels.classes))
    # Some of a model's names are surely its own. Some of its ids may as well be those of another task.
    are_numbers = any(isinstance(loosely(name), float) for name in labels.classes)
    if not numbers or None in numbers or (are_numbers and len(set(numbers)) < len(base)):
        reporter.notice(f"The base model has other labels ({shown(base)}), so its head is replaced by a new one.")
        return labels
    ours = dict(zip(numbers, labels.classes, strict=True))
    if all(map(_UNNAMED.fullmatch, base)):
        return replace(theirs, classes=tuple(ours.get(number, name) for number, name in enumerate(base)))
    if renamed := [f"{ours[number]} is {name}" for number, name in enumerate(base) if ours.get(number, name) != name]:
        reporter.notice(
            f"The labels are taken as the base model's, and its head is kept: {shown(renamed)}. "
            "For a new head, give the classes other names."
        )
    return theirs


def matched_with_model(labels: Labels, cells: Collection[str], reporter: Reporter) -> Labels:
    """Returns a finished model's labels, ready to read data that has these cells, and tells of any use of ids."""
    lists = [in_brackets(cell) or split(cell, ",") for cell in cells if not may_mean_no_label(cell)]
    has_vectors = are_vectors(lists) and len(lists[0]) == len(labels.classes)
    are_named = not all(_UNNAMED.fullmatch(name) or name.isdecimal() for name in labels.classes)
    if are_named and (has_vectors or any(labels.is_id(item) for items in lists for item in items)):
        ids = [f"{number} is {name}" for number, name in enumerate(labels.classes)]
        reporter.notice(f"The labels are taken as the ids of the model's classes: {shown(ids)}.")
    return replace(labels, has_vectors=has_vectors)
