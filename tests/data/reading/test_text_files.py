import bz2
import codecs
import gzip
import io
import lzma
import os
import tracemalloc

import pytest
import zstandard

from lmkiln.data.reading import read_lines
from lmkiln.util.errors import InputError

TEXT = "The café opened.\nIt was “quiet”.\n\nNobody came.\n"
EXPECTED = {
    "file": [TEXT],
    "paragraph": ["The café opened.\nIt was “quiet”.", "Nobody came."],
    "line": ["The café opened.", "It was “quiet”.", "<empty>", "Nobody came."],
}
COMPRESSORS = {"gzip": gzip.compress, "zstd": zstandard.compress, "xz": lzma.compress, "bzip2": bz2.compress}
SAVED = {
    "clean": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.replace("\n", "\r\n").encode("utf-16-be"),
    "utf-16-unmarked": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "no-final-newline": TEXT[:-1].encode(),
    "cp1252": TEXT.encode("cp1252"),
    **{name: compress(TEXT.encode()) for name, compress in COMPRESSORS.items()},
    **{
        f"{name}-members": compress(TEXT.encode()[:8]) + compress(TEXT.encode()[8:])
        for name, compress in COMPRESSORS.items()
    },
}
NUMBERED = "".join(f"line {number} of {number**3}\n" for number in range(30_000))


@pytest.mark.parametrize("saved", SAVED)
def test_saved_forms_give_the_clean_records(reader, saved):
    for documents, expected in EXPECTED.items():
        assert reader.read("my café.txt", SAVED[saved], documents=documents) == expected
    assert ("Windows-1252" in reader.notices) == (saved == "cp1252")
    lines = read_lines(io.BytesIO(SAVED[saved]), "input", reader.reporter)
    assert list(lines) == TEXT.split("\n")[:-1]


def test_only_line_feeds_end_lines(reader):
    line = "a\u2028b\u2029c\x85d\x0ce\rf"
    assert reader.read("a.txt", f"{line}\n\x0c\n", documents="line") == [line, "\x0c"]


@pytest.mark.parametrize("name", ["a.txt", "a.py", "a.md"])
def test_text_that_looks_like_a_table_stays_text(reader, name):
    for text in ('{"text": "one two three"}\n', "text,label\none,two\n"):
        assert reader.read(name, text) == [text]


@pytest.mark.parametrize("start", ["plain", "naïve café"])
@pytest.mark.parametrize("stray", [b"\xff", b"\x81", b"\xc3", b"\xe2\x80", b"\xff\xfe", b"\0" * 8])
def test_a_stray_byte_is_damage(reader, start, stray):
    first = f"{start}{' word' * 100}"
    content = first.encode() + b"\nbad " + stray + b" here\nlast\n"
    message = reader.refuse("a.txt", content)
    assert "a.txt, line 2" in message
    assert "--data.skip-damaged" in message
    assert reader.read("a.txt", content, documents="line", skip_damaged=True) == [first, "<damaged>", "last"]
    assert reader.read("a.txt", content, skip_damaged=True) == ["<damaged>"]


def test_utf8_after_windows_1252_is_refused(reader, small_blocks):
    content = b"caf\xe9\n" + b"filler\n" * 20 + "café\n".encode()
    assert "line 22" in reader.refuse("a.txt", content)
    assert reader.read("a.txt", content, documents="line", encoding="utf-8", skip_damaged=True)[-1] == "café"


@pytest.mark.parametrize(
    "text",
    [
        "Sie sagte „groß“ und ging, müde.",
        "Il a dit «\xa0été\xa0» à Noël.",
        "A ação não é fácil.",
        "¿Dónde está el niño? ¡Mañana volverá!",
        "Perché è così? La città può più.",
        "Räksmörgås är gott på sjön.",
        "Hyvää päivää, tämä on yö.",
        "Þetta er góður dagur, það er víst.",
        "Le cœur de l’œuvre coûte 5 €.",
        "£5, 20°C",
        "naïve",
    ],
)
def test_western_text_is_plain(reader, text):
    assert reader.read("a.txt", text.encode("cp1252")) == [text + "\n"]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Сегодня хорошая погода"),
        ("gbk", "今天天气很好"),
        ("cp932", "今日はいい天気です"),
        ("cp1250", "Zażółć gęślą jaźń, była"),
        ("cp1254", "Bugün hava çok güzel, değil mi? Işık"),
        ("mac-roman", "the café wasn’t “open” in été"),
    ],
)
@pytest.mark.parametrize("english_lines", [0, 500])
def test_other_encodings_must_be_named(reader, encoding, text, english_lines):
    text = "Nobody came to the house that day.\n" * english_lines + text
    assert "--data.encoding" in reader.refuse("a.txt", text.encode(encoding), skip_damaged=True)
    assert reader.read("a.txt", text.encode(encoding), encoding=encoding) == [text + "\n"]


def test_an_encoding_with_modes_survives_cuts(reader, small_blocks):
    text = "今日はいい天気です" * 20 + "\n"
    path = reader.write("a.txt", text.encode("iso2022_jp"))
    assert reader.records(path, encoding="iso2022_jp") == [text]
    reader.assert_resumes(path, encoding="iso2022_jp")


def test_line_feeds_long_after_carriage_returns_are_refused(reader, small_blocks):
    assert "line 41" in reader.refuse("a.txt", "one\r" * 40 + "two\nthree\n")


@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_broken_archive_is_damage(reader, name):
    half = COMPRESSORS[name](NUMBERED[:100_000].encode())
    assert f"{name} data is cut short" in reader.refuse("a.txt", half[:-3])
    assert f"{name} data is cut short" in reader.refuse("a.txt", half[:12])
    assert f"{name} data is corrupt" in reader.refuse("a.txt", half + b"this is not another member")
    *good, last = reader.read("a.txt", half + half[:12], documents="line", skip_damaged=True)
    assert good == NUMBERED[:100_000].split("\n")[:-1]
    assert last == "<damaged>"


def test_long_records_are_cut_at_the_best_place(reader, small_blocks):
    path = reader.write("a.txt", "short\n" + "word " * 15 + "x" * 70 + "\n")
    texts = [piece.text for piece in reader.pieces(path)]
    assert texts == ["short\n", "word " * 11 + "word", " word" * 3, " " + "x" * 61, "x" * 9 + "\n"]


@pytest.mark.parametrize("documents", ["file", "paragraph", "line"])
def test_one_giant_line_takes_little_memory(reader, documents):
    path = reader.write("a.txt", zstandard.compress(NUMBERED.replace("\n", " ").encode(), 1) * 40)
    tracemalloc.start()
    sizes = [len(piece.text) for piece in reader.pieces(path, documents=documents)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(sizes) == 40 * len(NUMBERED) + (documents == "file")
    assert max(sizes) <= 2**20
    assert peak < 16 * 2**20


def test_resuming_seeks_and_keeps_line_numbers(reader, small_blocks):
    path = reader.write("a.txt", b"a fine line\n" * 50 + b"bad \xff\n")
    pieces = reader.pieces(path, documents="line")
    cursor = [next(pieces) for _ in range(30)][-1].cursor
    pieces.close()
    path.write_bytes(b"\x81" * 100 + path.read_bytes()[100:])
    assert "line 51" in reader.refusal(path, start=cursor, documents="line")


def test_lines_come_from_a_pipe_before_it_closes(reader):
    source, sink = os.pipe()
    with os.fdopen(source, "rb") as stream, os.fdopen(sink, "wb", buffering=0) as writer:
        lines = read_lines(stream, "standard input", reader.reporter)
        writer.write(b"hi\n")
        assert next(lines) == "hi"
        writer.write(b"\nbad \xff\n")
        with pytest.raises(InputError, match="standard input, line 3"):
            next(lines)


def test_published_books(reader, public_data):
    books = reader.records(public_data / "as_published")
    assert len(books) == 5
    assert all("Project Gutenberg" in book[:30] and not set(book) & set("\r\ufeff\ufffd") for book in books)
    assert books[0] == (public_data / "as_published/16595-8.txt").read_text("latin-1")
