from collections import Counter

import pytest
from support import ENCODER, TINY, assert_card_runs, assert_same_run, metrics, read_json, sentences, write_lines
from transformers import AutoTokenizer, pipeline

import lmkiln


def restored(row):
    return [given if label == -100 else label for given, label in zip(row["input_ids"], row["labels"], strict=True)]


def test_it_learns_and_fills_masks_as_the_stock_pipeline_does(kiln, encoder):
    summary = read_json(encoder / "summary.json")
    assert summary["valid_accuracy"] > 0.3 and read_json(encoder / "model/config.json")["model_type"] == "modernbert"
    lines = "7: The cat sees the dog at [MASK].\n\nno mask\n7: The owl likes the hen on <mask> hill.\n"
    finished = kiln("predict", encoder, input=lines.encode())
    expected = ["7: The cat sees the dog at night.", "", "no mask", "7: The owl likes the hen on the hill."]
    assert finished.stdout.splitlines() == expected and "no [MASK]" in finished.stderr
    (ours,) = lmkiln.predict(encoder, "7: The cat sees the dog at [MASK].", probabilities=True)
    stock = pipeline("fill-mask", model=str(encoder / "model"))("7: The cat sees the dog at <mask>.")[0]
    assert ours["masks"][0][0] == {
        "token": stock["token_str"].strip(),
        "probability": pytest.approx(stock["score"], abs=1e-4),
    }
    assert_card_runs(kiln, encoder)


def test_masks_are_fresh_each_epoch(encoder):
    masks = {}
    for row in lmkiln.batches(encoder):
        masks.setdefault(tuple(restored(row)), []).append(tuple(row["labels"]))
    assert min(map(len, masks.values())) > 1
    assert sum(len(set(each)) == len(each) for each in masks.values()) > 0.95 * len(masks)


@pytest.mark.slow
def test_a_killed_run_ends_on_the_same_weights(kiln, text, encoder):
    kiln("train", "masked", text, *ENCODER, fault="at_step([70], lambda _: first_time() and kill())")
    assert_same_run(kiln.folder / "run", encoder)


def test_validation_masks_are_fixed_whatever_training_masks(kiln, text, encoder):
    valid = write_lines(kiln.folder / "valid.txt", sentences(200, seed=7))
    options = [
        "--mask.rate",
        "0.6",
        "--mask.whole-word",
        "--seed",
        "5",
        "--batch-ramp",
        "64",
        "512",
        "--data.length",
        "32",
    ]
    summary = kiln.here(
        "train",
        "masked",
        text,
        "--base",
        encoder,
        "--valid",
        valid,
        *options,
        "--budget",
        "20steps",
        "--out",
        "run",
        "--json",
    ).json
    for model, loss in ((encoder, "initial_valid_loss"), (kiln.folder / "run", "valid_loss")):
        scores = lmkiln.evaluate(model, valid, data={"length": 32})
        assert scores["loss"] == pytest.approx(summary[loss], abs=1e-4)
    assert scores["masks"] / summary["ledger"]["valid"]["kept_tokens"] == pytest.approx(0.15, abs=0.02)
    blocks = [row["blocks"] for row in metrics(kiln.folder / "run")]
    assert blocks == sorted(blocks) and (blocks[0], blocks[-1]) == (2, 16) and len(set(blocks)) > 5


def test_one_line_a_row_with_another_architecture_and_tokenizer(kiln):
    lines = [*sentences(25), "The " + "very " * 40 + "long line, with a <mask> in it."]
    write_lines(kiln.folder / "lines.txt", lines)
    options = [
        "--data.no-pack",
        "--model.arch",
        "roberta",
        "--tokenizer",
        "wordpiece",
        "--lowercase",
        "--model.context",
        "32",
    ]
    finished = kiln.here(
        "train", "masked", "lines.txt", *TINY, *options, "--budget", "1epochs", "--out", "run", "--json"
    )
    assert finished.json["ledger"]["truncated"] == 1 and "1 of 26 records are longer" in finished.stderr
    tokenizer = AutoTokenizer.from_pretrained(kiln.folder / "run/model")
    rows = Counter(tuple(restored(row)[: sum(row["attention_mask"])]) for row in lmkiln.batches(kiln.folder / "run"))
    assert rows == Counter(tuple(tokenizer(line.upper())["input_ids"][:32]) for line in lines)


def test_a_masks_spelling_in_the_text_stays_text(kiln):
    write_lines(kiln.folder / "text.txt", ["A <mask> and a <pad> in naïve 東京."] * 20)
    kiln.here(
        "train",
        "masked",
        "text.txt",
        *TINY,
        "--tokenizer",
        "unigram",
        "--data.no-shuffle",
        "--budget",
        "1epochs",
        "--out",
        "run",
    )
    tokenizer = AutoTokenizer.from_pretrained(kiln.folder / "run/model")
    ids = [token for row in lmkiln.batches(kiln.folder / "run") for token in restored(row)]
    assert tokenizer.mask_token_id not in ids and "A <mask> and a <pad> in naïve 東京." in tokenizer.decode(ids)


def test_a_model_of_the_wrong_kind_is_refused(kiln, text, encoder, reference):
    assert "but this needs an encoder" in kiln.refusal("train", "masked", text, "--base", reference)
    with pytest.raises(lmkiln.InputError, match="modernbert encoder, but this needs a decoder"):
        lmkiln.generate(encoder, "The")
    with pytest.raises(lmkiln.InputError, match="Use `lmkiln generate`"):
        lmkiln.predict(reference, "The [MASK]")
    with pytest.raises(lmkiln.InputError, match=r"--mask\.rate is for `train masked`"):
        lmkiln.train("causal", text, mask={"rate": 0.2})
