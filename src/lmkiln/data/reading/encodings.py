"""A file's encoding: the one that its byte-order mark or the user names, or else UTF-8, or else Windows-1252.

chardet judges bytes that are not UTF-8. Any other code page must be named, because on little text it can't be told
reliably which one it is. chardet is imported late, so that UTF-8 text never waits for it.
"""

import codecs

# UTF-32's marks go first, because one starts like UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_UNMARKED = {"utf-32": "utf-32-le", "utf-8-sig": "utf-8"}  # What these names mean for a file with no mark.
_HEAD_BYTES = 4096
# Windows-1252 is far commoner than its look-alikes, so it needs only this share of the best encoding's confidence.
# The value separates the Western and other samples of tests/data/reading/test_text_files.py.
_LEAST_WESTERN_CONFIDENCE = 0.2
_STRAY_BYTES = 3  # So few are too little for chardet to judge, and may be damage rather than another encoding.
# Bytes that Western text has next to never, and what is left of an accent or a quote that was cut.
_SIGNS_OF_DAMAGE = (b"\xff", b"\x81", b" \xc3 ", b"\xe2\x80")


def initial_encoding(head: bytes, asked: str | None) -> tuple[str | None, int]:
    """Returns the encoding, if the user or the first bytes decide it, and the length of the byte-order mark.

    A mark outranks the option, so that one option can serve a folder of mixed files.
    """
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding, len(mark)
    if asked == "utf-16":
        return _unmarked_utf16(head) or "utf-16-le", 0
    if asked:
        return _UNMARKED.get(asked, asked), 0
    return _unmarked_utf16(head), 0


def guess_encoding(data: bytes) -> str | None:
    """Judges bytes that are not valid UTF-8. Returns "cp1252", "utf-8" if they are only damaged, or else None."""
    as_utf8 = data.decode("utf-8", errors="replace")
    invalid = as_utf8.count("\ufffd")
    valid = _count_beyond_ascii(as_utf8) - invalid
    if valid > invalid:
        return "utf-8"
    has_utf8 = find_utf8(data) is not None
    if invalid <= _STRAY_BYTES:
        is_damaged = has_utf8 or any(sign in data for sign in _SIGNS_OF_DAMAGE)
        return "utf-8" if is_damaged else "cp1252"
    return "cp1252" if not has_utf8 and _is_western(data) else None


def find_utf8(data: bytes) -> int | None:
    """Returns where the first word is that must be UTF-8 rather than Windows-1252, if there is one."""
    if data.decode("utf-8", errors="ignore").isascii():
        return None
    for word in data.split():
        text = word.decode("utf-8", errors="ignore")
        if text.isascii():
            continue
        # Western text forms single characters by chance (ß before a closing quote), but not Latin letters,
        # punctuation or emoji.
        highest = ord(max(text))
        is_usual = highest < 0x180 or 0x2000 <= highest < 0x27C0 or 0x1F000 <= highest < 0x20000
        if is_usual or _count_beyond_ascii(text) > 1:
            return data.find(word)
    return None


def _count_beyond_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", errors="ignore"))


def _unmarked_utf16(head: bytes) -> str | None:
    """Returns the byte order of UTF-16 text that has no mark. In a Latin alphabet, every other byte of it is zero.

    chardet is not asked, because it takes some binary files for UTF-16, and a folder's would then be trained on.
    """
    head = head[:_HEAD_BYTES]
    even = head[0::2].count(0)
    odd = head[1::2].count(0)
    if len(head) < 8 or max(even, odd) < len(head) * 0.3 or min(even, odd) > len(head) * 0.02:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _is_western(data: bytes) -> bool:
    """Tells whether chardet finds Windows-1252 a likely encoding of these bytes."""
    import chardet

    # A lot of English would outvote a few lines in another script.
    lines = b"".join(line for line in data.splitlines(keepends=True) if not line.isascii())
    guesses = chardet.detect_all(lines, ignore_threshold=True, compat_names=False)
    least = _LEAST_WESTERN_CONFIDENCE * guesses[0]["confidence"]
    return any(guess["encoding"] in ("cp1252", "iso8859-1") and guess["confidence"] >= least for guess in guesses)
