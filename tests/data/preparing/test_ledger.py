"""Nothing vanishes or leaks uncounted."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from support import TINY, sentences, write_lines
from tokenizers import Tokenizer

import lmkiln


def trained_text(kiln, run="run"):
    tokenizer = Tokenizer.from_file(str(kiln.folder / run / "model/tokenizer.json"))
    labels = [label for row in kiln.here("batches", run).rows for label in row["labels"] if label >= 0]
    return tokenizer.decode(labels, skip_special_tokens=False)


def test_the_ledger_balances_by_reason(tmp_path, capsys):
    rng = random.Random(0)
    essay = " ".join(rng.choice(sentences(50)).split()[rng.randrange(6)] for _ in range(150))
    noise = "".join(chr(rng.randrange(0x4E00, 0x9FFF)) for _ in range(60))
    texts = [*sentences(300), *sentences(300)[:4], essay, essay + " again", "short", "long " * 500, noise, ""]
    file = write_lines(tmp_path / "a.jsonl", [*(json.dumps({"text": text}) for text in texts), "{broken"])
    clean = {"duplicates": "near", "min_length": 10, "max_length": 2000, "max_tokens_per_character": 1}
    ledger = lmkiln.prepare("causal", file, clean=clean, data={"skip_damaged": True})["ledger"]
    near = ledger["dropped"].pop("near_duplicate")
    ones = dict.fromkeys(["too_short", "too_long", "compresses_badly", "empty", "damaged"], 1)
    assert ledger["dropped"] == {"duplicate": 4, **ones} and 1 <= near < 100
    assert ledger["read"] == len(texts) + 1 == ledger["kept"] + ledger["held_out"] + 9 + near and ledger["held_out"]
    size = ledger["bytes"]
    assert (
        size["read"] == len("".join(texts).encode()) == size["kept"] + size["held_out"] + sum(size["dropped"].values())
    )
    assert f"records read {len(texts) + 1}" in capsys.readouterr().err


def test_nothing_left_stops_the_run(text):
    with pytest.raises(lmkiln.InputError, match=r"Nothing is left.*1 too long"):
        lmkiln.prepare("causal", text, clean={"max_length": 5})


def test_validation_that_copies_the_training_data_is_refused_and_overlap_is_reported(tmp_path, text, capsys):
    with pytest.raises(lmkiln.InputError, match="a copy of training data"):
        lmkiln.prepare("causal", text, valid=write_lines(tmp_path / "copy.txt", sentences(300)[::-3]))
    half = write_lines(tmp_path / "half.txt", sentences(300)[200:] + sentences(100, seed=5))
    assert lmkiln.prepare("causal", text, valid=half)["ledger"]["valid_overlap"] == pytest.approx(0.5, abs=0.05)
    assert "Overlap" in capsys.readouterr().err


@pytest.mark.parametrize("size", [15, 47])
def test_half_a_block_or_one_and_a_half_train_every_token(kiln, size):
    line = ("abcdefghijklmnopqrstuvwxyz" * 2)[: size - 1]
    write_lines(kiln.folder / "a.txt", [line])
    options = [*TINY, "--tokenizer", "bytes", "--data.no-shuffle", "--budget", "1epochs"]
    kiln.here("train", "causal", "a.txt", *options, "--out", "run")
    assert trained_text(kiln) == line + "\n<|endoftext|>"


def test_each_epoch_sees_each_token_once_and_long_records_are_not_cut(kiln):
    lines = [line * (1 + number % 2 * 9) for number, line in enumerate(sentences(101))]
    write_lines(kiln.folder / "a.txt", lines)
    write_lines(kiln.folder / "valid.txt", sentences(5, seed=99))
    options = [*TINY, "--data.documents", "line", "--valid", "valid.txt", "--budget", "2epochs", "--out", "run"]
    summary = kiln.here("train", "causal", "a.txt", *options, "--json").json
    assert Counter(trained_text(kiln)) == Counter("<|endoftext|>".join([*lines, ""]) * 2)
    assert summary["tokens"] == 2 * summary["ledger"]["kept_tokens"]
    assert {row["step"] for row in kiln.here("batches", "run", "--steps", "0:10").rows} == set(range(1, 11))


def test_sources_mix_by_weight(kiln):
    write_lines(kiln.folder / "a.txt", ["a" * 3000])
    write_lines(kiln.folder / "b.txt", ["b" * 30000])
    options = [*TINY, "--tokenizer", "bytes", "--data.weights", "3", "1", "--budget", "20steps", "--out", "run"]
    kiln.here("train", "causal", "a.txt", "b.txt", *options)
    counts = Counter(trained_text(kiln))
    assert counts["a"] / counts["b"] == pytest.approx(3, rel=0.05)


def test_a_token_file_is_one_continuous_stream(kiln):
    ids = np.random.default_rng(0).integers(0, 257, 500)
    ids.astype("<i4").tofile(kiln.folder / "train.bin")
    options = [*TINY, "--tokenizer", "bytes", "--data.shuffle", "false", "--budget", "1epochs", "--out", "run"]
    kiln.here("train", "causal", "train.bin", *options)
    assert [label for row in kiln.here("batches", "run").rows for label in row["labels"] if label >= 0] == ids[
        1:
    ].tolist()


def test_records_prints_what_was_read(kiln):
    (kiln.folder / "export é.csv").write_bytes('id;Text\r\n1;"007\r\nNA"\r\n2;café\r\n'.encode("utf-16"))
    assert kiln.here("records", "*.csv").rows == [{"text": "007\nNA"}, {"text": "café"}]


def test_passages_that_are_held_out_are_not_called_nothing(kiln):
    write_lines(kiln.folder / "book.txt", sentences(3000))
    told = kiln.here("prepare", "causal", "book.txt", "--tokenizer", "bytes").stderr
    assert "+ held out passages of them (" in told
