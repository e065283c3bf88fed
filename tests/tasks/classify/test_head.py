"""A classifier from a published encoder: its solved head, its frozen layers and their kept states."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import assert_close_runs, assert_same_run, read_json, reviews, sentences, train_here, write_lines

import lmkiln

WORDS = sorted({word.strip(".").lower() for text in sentences(200) for word in text.split()[1:]})
SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
FROZEN = {"freeze": 1, "budget": "40steps", "batch_tokens": 256, "checkpoint_every": "15steps", "keep_checkpoints": 9}
FROZEN["optimizer"] = {"lr": 1e-5}  # The states of a random model differ so little that more would wreck its head.


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Returns a folder of small encoders with random weights, one for each kind of head."""
    folder = tmp_path_factory.mktemp("bases")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer({token: number for number, token in enumerate(tokens)})
    for family in ("bert", "distilbert", "electra", "mpnet"):
        torch.manual_seed(0)
        shape = {**SHAPE, "hidden_dim": 128} if family == "distilbert" else SHAPE
        config = transformers.AutoConfig.for_model(family, vocab_size=len(tokens), pad_token_id=0, **shape)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder / family)
        tokenizer.save_pretrained(folder / family)
    write_lines(folder / "train.csv", reviews(300))
    return folder


@pytest.fixture(scope="module")
def frozen_run(bases):
    return train_here("classify", bases / "train.csv", base=bases / "bert", out=bases / "frozen", **FROZEN)


@pytest.mark.parametrize("family", ["bert", "distilbert", "electra", "mpnet"])
def test_the_head_is_solved_before_the_first_step(tmp_path, bases, family):
    run = train_here("classify", bases / "train.csv", base=bases / family, budget="1steps", out=tmp_path / "run")
    summary = read_json(run / "summary.json")
    assert summary["initial_valid_accuracy"] > 0.95 and not summary["worse_than_start"]
    stock = transformers.pipeline("text-classification", model=str(run / "model"))
    texts = sentences(30, seed=7)
    assert [each["label"] for each in stock(texts)] == ["night" if "night" in text else "day" for text in texts]


def test_a_score_is_solved_in_its_own_units(tmp_path, bases):
    rows = [{"text": text, "label": 7000.5 + 300 * ("night" in text)} for text in sentences(200)]
    data = write_lines(tmp_path / "prices.jsonl", map(json.dumps, rows))
    run = train_here("classify", data, base=bases / "bert", budget="1steps", out=tmp_path / "run")
    summary = read_json(run / "summary.json")
    assert summary["initial_valid_pearson"] > 0.95 and summary["initial_valid_loss"] < 0.1


def test_frozen_layers_and_embeddings_stay_as_they_were(bases, frozen_run):
    before = load_file(bases / "bert/model.safetensors")
    after = load_file(frozen_run / "model/model.safetensors")
    after |= load_file(frozen_run / "checkpoints/step-00000040/model.safetensors")
    changed = {name for name in before.keys() & after.keys() if not torch.equal(before[name], after[name])}
    assert changed and all(".layer.1." in name for name in changed)


def test_a_run_that_has_kept_no_states_yet_goes_on_to_the_same_weights(tmp_path, frozen_run):
    plan = read_json(frozen_run / "plan.json")
    assert plan["fine_tuning"]["kept_examples"] > 250
    run = shutil.copytree(frozen_run, tmp_path / "run")
    for name in ("model", "checkpoints/step-00000030", "checkpoints/step-00000040"):
        shutil.rmtree(run / name)
    (run / "summary.json").unlink()
    lmkiln.resume(run, launcher="inline")
    assert_same_run(run, frozen_run)


def test_kept_states_change_nothing_but_rounding(tmp_path, bases, frozen_run, monkeypatch):
    monkeypatch.setattr("lmkiln.models.forward.frozen_below.FrozenBelow.keep_states_of", lambda *_: None)
    run = train_here("classify", bases / "train.csv", base=bases / "bert", out=tmp_path / "run", **FROZEN)
    assert_close_runs(run, frozen_run)


def test_a_decoder_can_freeze_its_lower_layers(tmp_path, text):
    options = {"data": {"length": 32}, "batch_tokens": 128, "budget": "3steps"}
    base = train_here("causal", text, model={"layers": 2, "width": 32}, out=tmp_path / "base", **options)
    run = train_here("causal", text, base=base, freeze=1, out=tmp_path / "run", **options)
    before, after = (load_file(each / "model/model.safetensors") for each in (base, run))
    changed = {
        name.split(".")[-2] for name in before if not torch.equal(before[name], after[name]) and ".1." not in name
    }
    assert changed == {"norm", "lm_head"}


def test_freezing_needs_a_base_with_enough_layers(kiln, bases):
    train = ["train", "classify", bases / "train.csv", "--budget", "1steps", "--freeze", "3"]
    assert "Name one with --base" in kiln.here(*train, status=2).stderr
    assert "The most is 2" in kiln.here(*train, "--base", bases / "bert", status=2).stderr
