"""Telling a file's encoding from its bytes, and only where they make it plain."""

import codecs
import re

# UTF-32's marks go first, because one starts like UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_MULTIBYTE = rb"(?:[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3})"
# Western text forms some UTF-8 sequences by chance (ß before a closing quote), but not these.
SURELY_UTF8 = re.compile(
    rb"(?=[\xc2-\xf4])(?:[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\x9e][\x80-\xbf]|\xf0\x9f|" + _MULTIBYTE + rb"{2})"
)
# What other encodings and stray bytes look like when read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"""
      (?=[^\0-\x7f]*[À-ÿ])[^\0-\x7f\xa0«»“”„‘’…–—]{4,}   # a run with no ASCII letter: another alphabet
    | (?<=[a-z])[À-ÖØ-ÞŠŒŽŸ]                             # a capital inside a word
    | (?<=[A-Za-z])[‚„†‡ˆ‰‹›¡-¬¯-³¶¸-¿](?=[A-Za-z])       # a symbol inside a word
    | [ÿƒ¤¨¯¸˜\ufffd]
    | (?<![A-Za-zÀ-ÿ])[ÃÂÐÞþð](?![A-Za-zÀ-ÿ])            # the remains of a UTF-8 sequence
    | â€
    """,
    re.VERBOSE,
)
_STRAY_BYTES = 3


def initial_encoding(head: bytes, asked: str | None) -> tuple[str | None, int]:
    """The encoding, if the user or the first bytes settle it, and the length of the byte-order mark.

    A mark outranks the option, so that one option can serve a folder of mixed files.
    """
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding, len(mark)
    if asked == "utf-16":
        return _unmarked_utf16(head) or "utf-16-le", 0
    if asked:
        return {"utf-32": "utf-32-le", "utf-8-sig": "utf-8"}.get(asked, asked), 0
    return _unmarked_utf16(head), 0


def _unmarked_utf16(head: bytes) -> str | None:
    """In the UTF-16 of a Latin alphabet, every other byte is zero."""
    head = head[:4096]
    even = head[0::2].count(0)
    odd = head[1::2].count(0)
    if len(head) < 8 or max(even, odd) < len(head) * 0.3 or min(even, odd) > len(head) * 0.02:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def guess_encoding(data: bytes) -> str | None:
    """For bytes that aren't valid UTF-8: "utf-8" if they are damaged, "cp1252", or None if it isn't plain."""
    as_utf8 = data.decode("utf-8", errors="replace")
    invalid = as_utf8.count("\ufffd")
    valid = len(as_utf8) - len(as_utf8.encode("ascii", errors="ignore")) - invalid
    if valid > invalid:
        return "utf-8"
    if not SURELY_UTF8.search(data):
        western = data.decode("cp1252", errors="replace")
        suspect = sum(map(len, _NOT_WESTERN.findall(western)))
        if suspect * 20 <= len(data) - len(western.encode("ascii", errors="ignore")):
            return "cp1252"
    return "utf-8" if invalid <= _STRAY_BYTES else None
