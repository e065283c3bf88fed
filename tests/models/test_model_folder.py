"""The model folder is the trained model, for stock transformers, anywhere."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import TINY, assert_card_runs, needs_compiler, read_json, sentences, write_lines
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln


def stock_loss(folder, text):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(text)["input_ids"], tokenizer.eos_token_id]])
    return model(ids, labels=ids).loss.item()


@pytest.mark.parametrize(
    "options",
    [
        ["--model.set", "tie_word_embeddings=true", "--model.set", "rope_theta=777"],
        pytest.param(["--compile"], marks=[needs_compiler, pytest.mark.slow]),
    ],
    ids=["tied", "compiled"],
)
def test_a_moved_model_gives_the_loss_that_training_saw(kiln, text, options):
    valid = sentences(1, seed=900)[0]
    cache = kiln.use_own_cache()
    write_lines(kiln.folder / "valid.txt", [valid])
    arguments = [*TINY, "--valid", "valid.txt", "--budget", "12steps", "--precision", "fp32", "--out", "run", "--json"]
    summary = kiln.here("train", "causal", text, *arguments, *options).json
    compiler = read_json(kiln.folder / "run/plan.json")["setup"]["compiler"]
    moved = shutil.move(kiln.folder / "run/model", kiln.folder / "elsewhere")
    shutil.rmtree(kiln.folder / "run")
    shutil.rmtree(cache)
    assert stock_loss(moved, valid + "\n") == pytest.approx(summary["valid_loss"], abs=1e-4)
    names = load_file(moved / "model.safetensors")
    config = read_json(moved / "config.json")
    assert not any("_orig_mod" in name for name in names) and "auto_map" not in config
    if "--compile" in options:
        assert compiler == "torch.compile" and "lm_head.weight" in names
    else:
        assert "lm_head.weight" not in names
        assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 777  # Where 4 and 5 look.


def test_the_model_cards_lines_run_offline(kiln, reference):
    assert_card_runs(kiln, reference)


def test_a_tokenizer_too_large_for_its_model_is_refused_with_both_sizes(copied_run):
    tokenizer = AutoTokenizer.from_pretrained(copied_run / "model")
    size = len(tokenizer)
    tokenizer.add_tokens(["<one>", "<two>"])
    tokenizer.save_pretrained(copied_run / "model")
    with pytest.raises(lmkiln.InputError, match=f"{size + 2} tokens, but .* only {size}"):
        lmkiln.generate(copied_run, "The")
