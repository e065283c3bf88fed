import gzip
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from lmkiln.data.reading import fingerprint, fingerprints
from lmkiln.util.errors import InputError

NOISE = random.Random(0).randbytes(4000)


def names(reader, listing):
    return [Path(file.name).relative_to(reader.folder).as_posix() for file in listing.files]


def test_a_folder_is_sorted_and_its_other_files_are_counted(reader):
    for name in ("b.txt", "a/z.md", "B2.txt", "a b/é.py", ".hidden", ".git/config", "~$draft.docx"):
        reader.write(name, "some text")
    others = {"c.png": NOISE, "d.bin": bytes(range(256)), "e.txt": " \n", "f.gz": gzip.compress(b"")}
    for name, content in {**others, "g.pdf": b"%PDF-1.7", "h.docx": b"PK\3\4", "i.zip": b"PK\3\4"}.items():
        reader.write(name, content)
    listing = reader.find(reader.folder, reader.folder / "b.txt")
    assert names(reader, listing) == ["B2.txt", "a b/é.py", "a/z.md", "b.txt", "b.txt"]
    assert [(file.source, file.size) for file in listing.files] == [(0, 9)] * 4 + [(1, 9)]
    assert listing.skipped == {"hidden": 3, "binary": 2, "empty": 2, "damaged": 3}
    assert "g.pdf" in reader.notices


def test_globs(reader, monkeypatch):
    for name in ("a.txt", "b.md", "[a].txt", "[x]/c.txt", "[x]/deep/d.txt", ".old/e.txt", ".f.txt"):
        reader.write(name, name)
    monkeypatch.chdir(reader.folder)
    assert reader.records("?.*") == ["a.txt\n", "b.md\n"]
    assert reader.records("[a].txt") == ["[a].txt\n"]
    assert reader.records("[x]/*") == reader.records("**/[cd].txt") == ["[x]/c.txt\n", "[x]/deep/d.txt\n"]
    assert reader.records(".old/*") == reader.records(".old") == [".old/e.txt\n"]
    assert reader.records(".*.txt") == [".f.txt\n"]
    assert reader.find("**/*.txt").skipped == {"hidden": 1}
    assert reader.records((reader.folder / "a.txt").as_uri()) == ["a.txt\n"]
    assert "No file matches *.csv" in reader.refusal("*.csv")


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege, and there are no named pipes")
def test_links_and_pipes(reader):
    reader.write("real/a.txt", "text")
    (reader.folder / "real/loop").symlink_to(reader.folder)
    (reader.folder / "broken").symlink_to(reader.folder / "gone")
    os.mkfifo(reader.folder / "pipe")
    listing = reader.find(reader.folder)
    assert (names(reader, listing), listing.skipped) == (["real/a.txt"], {"special": 2})
    assert names(reader, reader.find(reader.folder / "**/*.txt")) == ["real/a.txt"]
    assert "Save it as a file" in reader.refusal(reader.folder / "pipe")


def test_a_missing_path_gets_the_nearest_spelling(reader):
    path = reader.write("books/alice.txt", "text")
    for typo in ("books/alcie.txt", "boks/alice.txt"):
        assert f"Did you mean {path}?" in reader.refusal(reader.folder / typo)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (NOISE, "binary"),
        (b"%PDF-1.4\n", "PDF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(5),
)
def test_nothing_to_read_is_refused(reader, content, cause):
    assert cause in reader.refuse("a.txt", content)
    assert "has nothing to read (skipped: 1 " in reader.refusal(reader.folder)


@pytest.mark.parametrize(
    ("source", "module", "extra"),
    [
        ("s3://bucket/a.txt", "s3fs", "s3"),
        ("gs://bucket/a.txt", "gcsfs", "gs"),
        ("hf://datasets/owner/name", "datasets", "datasets"),
        ("a.parquet", "pyarrow", "parquet"),
    ],
)
def test_a_missing_extra_gives_the_install_command(reader, monkeypatch, source, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.chdir(reader.write("a.parquet", b"PAR1\x15").parent)
    with pytest.raises(InputError, match=rf'pip install "lmkiln\[{extra}\]"'):
        reader.find(source)


def test_importing_loads_no_heavy_library():
    heavy = {"torch", "transformers", "pyarrow", "datasets", "fsspec"}
    code = f"import sys, lmkiln.data.reading; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_fingerprints_follow_content_and_not_location(reader):
    def of(*sources):
        return fingerprint(reader.find(*sources).files, reader.reporter)

    first = reader.write("one/a.txt", "text\nx")
    second = reader.write("one/b.txt", "more")
    original = of(first.parent)
    assert of(first, second) != original
    moved = first.parent.rename(reader.folder / "two")
    assert of(moved) == original
    assert of(reader.write("a.csv", "text\nx")) != of(moved / "a.txt")
    status = (moved / "b.txt").stat()
    os.utime(reader.write("two/b.txt", "mare"), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert of(moved) != original


def test_large_files_are_known_by_size_time_and_samples(reader, monkeypatch):
    def of(content, time):
        path = reader.write("a.txt", content)
        os.utime(path, (time, time))
        return fingerprint(reader.find(path).files, reader.reporter)

    monkeypatch.setattr(fingerprints, "FULL_HASH_BYTES", 1000)
    text = "a" * 1_000_000
    assert of(text, 1e9) == of(text[:100_000] + "b" + text[100_001:], 1e9)
    assert len({of(text, 1e9), of(text, 2e9), of(text[:-1] + "b", 1e9), of(text + "a", 1e9)}) == 4
