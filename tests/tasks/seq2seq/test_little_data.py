"""Back-translation, subword sampling, frozen parts and the repetition penalty."""

import json

import pytest
from safetensors.torch import load_file
from support import read_json, toy_pairs, train_here, wait_until, write_lines, write_pairs
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln

CONFIG = ["batch_tokens = 512", "[model]", "layers = 1", "width = 64", "dropout = 0.0"]
COMMAND = ["backtranslate", "--source", "train.en", "--target", "train.de", "--monolingual", "more.de"]
COMMAND += ["--budget", "120steps", "--config", "small.toml", "--out", "job", "--launcher", "inline", "--json"]


def test_back_translation_goes_on_from_any_stage(kiln):
    write_pairs(kiln.folder, "train", 200)
    more = write_pairs(kiln.folder, "more", 300, seed=1)
    write_lines(kiln.folder / "small.toml", CONFIG)
    job = kiln.folder / "job"
    for sign in ("reverse/metrics.jsonl", "reverse/report.html"):
        running = kiln.start(*COMMAND)
        wait_until((job / sign).exists)
        running.process.kill()
        running.process.wait()
    reverse = (job / "reverse/summary.json").read_bytes()
    result = kiln.here(*COMMAND).json
    assert (job / "reverse/summary.json").read_bytes() == reverse
    assert result["valid_bleu"] > 80

    held_out = {json.loads(line)["target"] for line in (job / "valid.jsonl").read_bytes().splitlines()}
    truth = dict(zip(*(more[code].read_text(encoding="utf-8").splitlines() for code in ("de", "en")), strict=True))
    mixed = list(map(json.loads, (job / "mixed.jsonl").read_bytes().splitlines()))
    made = [pair for pair in mixed if pair["source"].startswith("¤ ")]
    assert len(mixed) - 180 == len(made) == result["synthetic_pairs"] > 250
    assert sum(pair["source"][2:] == truth[pair["target"]] for pair in made) > 0.8 * len(made)
    assert not held_out & {pair["target"] for pair in made}

    assert kiln.here(*COMMAND).json["train_seconds"] == result["train_seconds"]
    assert "other data or options" in kiln.here(*COMMAND, "--seed", "1", status=2).stderr
    assert "targets' language, de, not fr" in kiln.here(*COMMAND, "--monolingual", "more.fr", status=2).stderr
    assert "holds other files" in kiln.here(*COMMAND, "--out", ".", status=2).stderr


@pytest.mark.parametrize("kind", ["bpe", "unigram", "wordpiece"])
def test_sampled_subwords_spell_the_same_text(tmp_path, kind):
    files = write_pairs(tmp_path, "train", 100)
    settings = {"source": files["en"], "target": files["de"], "tokenizer": kind, "model": {"layers": 1, "width": 32}}
    runs = [
        train_here("seq2seq", **settings, budget="2steps", data={"subword_sampling": rate}, out=tmp_path / str(rate))
        for rate in (0, 0.3)
    ]
    plain, sampled = ([row["input_ids"] for row in lmkiln.batches(run)] for run in runs)
    decode = Tokenizer.from_file(str(runs[0] / "model/tokenizer.json")).decode_batch
    assert decode(sampled) == decode(plain) and sampled != plain
    assert sampled == [row["input_ids"] for row in lmkiln.batches(runs[1])]


@pytest.mark.parametrize("parts", ["encoder", "decoder", "embeddings", "encoder,embeddings"])
def test_only_the_named_parts_stay_as_they_are(tmp_path, translator, parts):
    files = write_pairs(tmp_path, "train", 60, seed=3)
    data = {"source": files["en"], "target": files["fr"], "keep_every": "3steps"}
    run = train_here("seq2seq", **data, base=translator, freeze=parts, budget="4steps", out=tmp_path / "run")
    before = load_file(translator / "model/model.safetensors")
    after = load_file(run / "milestones/step-00000003/model.safetensors")
    for name, weight in before.items():
        part = "embeddings" if "embed_" in name or "shared" in name else name.split(".")[1:2]
        part = part if part == "embeddings" else "".join(part)
        if part and "k_proj.bias" not in name:
            assert weight.equal(after[name]) == (part in parts), name
    assert read_json(run / "plan.json")["model"]["frozen_parts"] == parts.split(",")


def test_a_part_that_the_model_lacks_is_refused(tmp_path, reference, text):
    with pytest.raises(lmkiln.InputError, match="for an encoder-decoder"):
        train_here("causal", text, base=reference, freeze="encoder", budget="1steps", out=tmp_path / "run")
    with pytest.raises(lmkiln.InputError, match="one or two of"):
        train_here("causal", text, base=reference, freeze="encoder,decoder,embeddings")


def test_a_decoders_repetition_penalty_is_stock_transformers_in_any_batch(reference):
    prompts = ["The cat", "12: The owl sees the hen by the"]
    settings = {"max_new_tokens": 8, "repetition_penalty": 5.0}
    found = lmkiln.generate(reference, prompts, greedy=True, **settings)
    assert found != lmkiln.generate(reference, prompts, greedy=True, max_new_tokens=8)
    tokenizer, model = (kind.from_pretrained(reference / "model") for kind in (AutoTokenizer, AutoModelForCausalLM))
    for prompt, text in zip(prompts, found, strict=True):
        ids = model.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, **settings)
        assert text == tokenizer.decode(ids[0], skip_special_tokens=True)


def test_a_translator_repeats_less_under_a_penalty(translator):
    lines = toy_pairs(8, seed=5)["en"]
    plain, penalised = (
        " ".join(lmkiln.generate(translator, lines, target_language="de", greedy=True, repetition_penalty=penalty))
        for penalty in (1, 10)
    )
    assert penalised.count("eht") < plain.count("eht")
