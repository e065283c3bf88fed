"""Finds what a tokenizer leaves out of the user's text, which unlike an unknown token leaves no trace in the ids."""

import unicodedata
from collections import Counter

from lmkiln.data.reading.text_files import END_OF_TEXT
from lmkiln.data.tokenizers.survey import Survey
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.util.events import Reporter

_MOST_CHARACTERS = 500_000  # Of the survey's sample, which is from all over the text.
_MOST_SHOWN = 5
_AWKWARD_TEXT = "a\n\n  b\tq\u0301\u200b\x07\ufffdc"  # A tokenizer that gives this back needs no closer look.


def name_lost_text(tokenizer: TextTokenizer, surveyed: Survey, reporter: Reporter) -> None:
    """Gives a notice if the data has line breaks, indentation or characters that the tokenizer drops."""
    keeps_all = tokenizer.is_byte_level or _AWKWARD_TEXT in tokenizer.decode(tokenizer.ids([_AWKWARD_TEXT])[0])
    if keeps_all or not (surveyed.folder / "sample.json").exists():  # Token files have no sample.
        return
    text = _sample_text(surveyed)
    # A sample of packed text has a line break after each record, so there only a blank line proves one.
    spacings = {"line breaks": "\n\n" if surveyed.joins_records else "\n", "tabs": "\t", "indentation": "\n  "}
    lost = [name for name, spacing in spacings.items() if spacing in text and _is_one_space(tokenizer, spacing)]
    characters = [each for each, _ in Counter(text).most_common() if not each.isspace() and each != "\0"]
    without, *found = tokenizer.ids(["ab", *(f"a{each}b" for each in characters)])
    if tokenizer.unknown_id not in without:
        dropped = [each for each, ids in zip(characters, found, strict=True) if ids == without]
        lost += map(_described, dropped[:_MOST_SHOWN])
        if len(dropped) > _MOST_SHOWN:
            lost.append(f"{len(dropped) - _MOST_SHOWN} more characters")
    if lost:
        reporter.left_out(
            f"The tokenizer leaves these out of the text, so the model can neither see nor write them: "
            f"{', '.join(lost)}. If they matter, use a model with a byte-level tokenizer."
        )


def name_end_markers(tokenizer: TextTokenizer, surveyed: Survey, reporter: Reporter) -> None:
    """Gives a notice if the data spells out an end token. That stays text, whatever its writer meant."""
    if not (surveyed.folder / "sample.json").exists():
        return
    text = _sample_text(surveyed)
    for spelling in dict.fromkeys([END_OF_TEXT, tokenizer.spelling(tokenizer.end_id)]):
        if text.count(spelling) > 1:
            advice = "Each record gets an end token without it."
            if spelling == END_OF_TEXT and surveyed.joins_records:
                advice = "If it parts the documents of a text file, give --data.documents endoftext."
            reporter.left_out(f"The data holds {spelling}, which is trained as text, not as a special token. {advice}")


def _sample_text(surveyed: Survey) -> str:
    """Returns a bounded part of the sample, with a zero character between its passages."""
    return "\0".join(passage.strip() for passage in surveyed.sample(0))[:_MOST_CHARACTERS]


def _is_one_space(tokenizer: TextTokenizer, spacing: str) -> bool:
    """Tells whether the tokenizer makes no more of this white space than of one space, or than of none."""
    spaced, *plain = tokenizer.ids([f"a{spacing}b", "a b", "ab"])
    return spaced in plain


def _described(character: str) -> str:
    return f"U+{ord(character):04X} {unicodedata.name(character, '').lower()}".strip()
