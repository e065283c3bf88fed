import gzip

import numpy as np
import pytest

from lmkiln.config.options import ReadOptions
from lmkiln.data.reading import read_token_chunks
from lmkiln.util.errors import InputError

IDS = np.random.default_rng(0).integers(0, 50257, 5000)


def shard(ids, magic=20240520, version=1, dtype="<u2"):
    return np.array([magic, version, len(ids)] + [0] * 253, "<i4").tobytes() + ids.astype(dtype).tobytes()


def chunks(reader, path, start=0, **options):
    (file,) = reader.find(path, **options).files
    assert file.holds_tokens
    return list(read_token_chunks(file, ReadOptions(**options), start))


@pytest.mark.parametrize(
    ("ids", "write"),
    [
        (IDS, shard),
        (IDS, lambda ids: gzip.compress(shard(ids))),
        (IDS * 2, lambda ids: shard(ids, 20240801, 7, "<u4")),
        (IDS, lambda ids: ids.astype("<u2").tobytes()),
        (IDS % 65, lambda ids: ids.astype("<u2").tobytes()),
        (IDS, lambda ids: ids.astype("<i4").tobytes()),
        (IDS % 65, lambda ids: ids.astype("<i4").tobytes()),
    ],
    ids=["gpt-2", "gzip", "llama-3", "uint16", "small-uint16", "int32", "small-int32"],
)
def test_layouts_are_told_by_content(reader, ids, write):
    path = reader.write("train.bin", write(ids))
    assert np.array_equal(np.concatenate(chunks(reader, path)), ids)
    assert np.array_equal(np.concatenate(chunks(reader, path, start=1234)), ids[1234:])
    assert chunks(reader, path, start=len(ids)) == []


def test_chunks_hold_a_million_ids(reader):
    path = reader.write("ids", np.resize(IDS, 2_000_010).astype("<u2").tobytes())
    assert [len(chunk) for chunk in chunks(reader, path, 3, format="uint16")] == [10**6, 10**6, 7]


@pytest.mark.parametrize(
    ("content", "format", "cause"),
    [
        (shard(IDS)[:-2], "auto", "promises 5,000 tokens"),
        (gzip.compress(shard(IDS) + b"\0\0"), "auto", "promises 5,000 tokens"),
        (gzip.compress(shard(IDS))[:-9], "auto", "cut short"),
        (shard(IDS)[:100], "auto", "cut short"),
        (shard(IDS, version=2), "auto", "version 2"),
        (shard(IDS), "uint16", "--data.format llmc"),
        (IDS.astype("<u2").tobytes(), "llmc", "no llm.c header"),
        (IDS.astype("<i4").tobytes()[:-2], "auto", "whole number of int32"),
        (IDS.astype("<i8").tobytes(), "auto", "binary file"),
        (np.random.default_rng(0).bytes(9000), "auto", "binary file"),
    ],
    ids=range(10),
)
def test_bad_token_files_are_refused(reader, content, format, cause):
    with pytest.raises(InputError, match=cause):
        chunks(reader, reader.write("a.bin", content), format=format)


@pytest.mark.parametrize("content", [shard(IDS), IDS.astype("<u2").tobytes()], ids=["llm.c", "nanoGPT"])
def test_text_and_tokens_do_not_mix(reader, content):
    reader.write("train.bin", content)
    reader.write("notes.txt", "text")
    assert "train.bin holds token ids, but" in reader.refusal(reader.folder)
    assert reader.find(reader.folder, format="llmc").skipped == {"not_tokens": 1}


def test_published_shards(reader, public_data):
    assert [len(chunk) for chunk in chunks(reader, public_data / "llmc/tiny_shakespeare_val.bin")] == [32768]
