"""Starting from a trained model."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import read_json, reviews, sentences, write_lines
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    T5Config,
    T5ForConditionalGeneration,
    pipeline,
)

import lmkiln
from lmkiln.config.plan import Setup
from lmkiln.data.batching.blocks import cut_rows
from lmkiln.models.builder import load_model
from lmkiln.models.configs import context_of
from lmkiln.models.forward.decoder import decoder_loss
from lmkiln.models.forward.encoder import encoder_loss
from lmkiln.tasks.kinds import DECODER, ENCODER, ENCODER_DECODER, config_of_kind
from lmkiln.tasks.masked.masks import Masker
from lmkiln.tasks.trained_model import load
from lmkiln.util.events import Reporter

SHORT = ["--data.length", "32", "--batch-tokens", "128", "--out", "run", "--json"]
DOCUMENTS = ["It was a dark and stormy night, and the rain fell in torrents.", " ".join(sentences(12))]


def test_a_run_goes_on_at_a_gentle_rate_with_added_tokens(kiln, reference):
    tokenizer = AutoTokenizer.from_pretrained(reference / "model")
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(kiln.folder / "tokenizer")
    write_lines(kiln.folder / "new.txt", [line.replace("cat", "zebra") for line in sentences(300)])
    summary = kiln.here(
        "train", "causal", "new.txt", "--base", reference, "--tokenizer", "tokenizer", *SHORT, "--budget", "40steps"
    ).json
    rates = read_json(kiln.folder / "run/plan.json")["optimizer"]
    assert summary["valid_loss"] < summary["initial_valid_loss"]
    assert rates["embedding_lr"] < 0.4 * read_json(reference / "plan.json")["optimizer"]["embedding_lr"]
    model = AutoModelForCausalLM.from_pretrained(kiln.folder / "run/model")
    assert model.config.vocab_size == model.lm_head.out_features == len(tokenizer)


def test_lora_is_saved_merged_and_resumes_only_on_its_own_base(kiln, copied_run, text):
    base = copied_run.rename(kiln.folder / "base")
    valid = write_lines(kiln.folder / "valid.txt", sentences(40, seed=3))
    lora = ["--lora.rank", "4", "--lora.targets", "v_proj", "down_proj", "--budget", "30steps"]
    summary = kiln.here("train", "causal", text, "--base", base, "--valid", valid, *lora, *SHORT).json
    before, after = (load_file(run / "model/model.safetensors") for run in (base, kiln.folder / "run"))
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys() and changed == {"v_proj", "down_proj"}
    assert lmkiln.evaluate(kiln.folder / "run", valid, data={"length": 32})["loss"] == pytest.approx(
        summary["valid_loss"], abs=1e-4
    )
    checkpoint = load_file(max((kiln.folder / "run/checkpoints").glob("step-*")) / "model.safetensors")
    assert all("lora_" in name for name in checkpoint)
    save_file({name: 2 * x for name, x in before.items()}, base / "model/model.safetensors")
    assert "--base or --teacher have changed" in kiln.refusal("resume", "run", "--budget", "40steps")


def test_a_model_that_needs_its_own_code_or_a_network_is_refused(kiln, text, reference):
    folder = shutil.copytree(reference / "model", kiln.folder / "custom")
    config = read_json(folder / "config.json") | {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (folder / "mine.py").write_text("open('ran', 'w')", encoding="utf-8")
    assert "needs its own code" in kiln.refusal("train", "causal", text, "--base", folder)
    assert not (kiln.folder / "ran").exists()
    assert "network" in kiln.refusal("train", "causal", text, "--base", "someone/some-model", HF_HUB_OFFLINE="1")


@pytest.mark.network
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
@torch.no_grad()
def test_a_published_decoders_loss_is_its_own(published, name):
    model, tokenizer = load(published(name), DECODER, "cpu", Reporter())
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = 0
    documents = tokenizer.ids(DOCUMENTS)
    for ids in documents:
        row = torch.tensor([[tokenizer.start_id, *ids, tokenizer.end_id]])
        expected += stock(row, labels=row).loss.item() * (len(ids) + 1)
    block = np.array([tokenizer.end_id, *(token for ids in documents for token in (*ids, tokenizer.end_id))])
    batch = cut_rows([block], len(block) - 1, tokenizer.end_id, tokenizer.start_id)
    assert decoder_loss(model, Setup())(batch).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "context"),
    [
        ("distilbert/distilbert-base-uncased", 512),
        ("FacebookAI/roberta-base", 512),
        ("answerdotai/ModernBERT-base", 8192),
    ],
)
@torch.no_grad()
def test_a_published_encoders_loss_is_its_own(published, name, context):
    model, tokenizer = load(published(name), ENCODER, "cpu", Reporter())
    stock = AutoModelForMaskedLM.from_pretrained(name)
    stock_tokenizer = AutoTokenizer.from_pretrained(name)
    documents = stock_tokenizer(DOCUMENTS)["input_ids"]
    block = np.concatenate(documents)[1:-1]
    batch = Masker(tokenizer, 0.3).packed([block], [(0,)], len(block) + 2)
    expected = 0
    start = 0
    for ids in documents:
        inputs, labels = (torch.from_numpy(x[:, start : start + len(ids)]) for x in (batch.input_ids, batch.labels))
        assert torch.where(labels < 0, inputs, labels)[0].tolist() == ids
        expected = expected + stock(inputs, labels=labels).loss.item() * (labels >= 0).sum().item()
        start = start + len(ids)
    assert encoder_loss(model, Setup())(batch).item() == pytest.approx(expected, rel=1e-4)
    assert context_of(model.config) == context
    pair = stock_tokenizer(*DOCUMENTS, truncation=True, max_length=25, return_token_type_ids=True)
    assert tokenizer.pair.fill(*tokenizer.ids(DOCUMENTS), 25) == (pair["input_ids"], pair["token_type_ids"])


@pytest.mark.network
def test_a_published_encoder_is_tuned_and_stays_stock(kiln, published):
    write_lines(kiln.folder / "text.txt", sentences(40))
    base = published("distilbert/distilbert-base-uncased")
    summary = kiln.here("train", "masked", "text.txt", "--base", base, *SHORT, "--budget", "3steps").json
    assert (
        summary["initial_valid_loss"] < 7
        and read_json(kiln.folder / "run/model/config.json")["model_type"] == "distilbert"
    )
    assert lmkiln.predict(kiln.folder / "run", "The capital of France is [MASK] today.")[0].split()[5].isalpha()
    row = next(lmkiln.batches(kiln.folder / "run"))["input_ids"]
    assert (row[0], max(row[1:], key=lambda token: token == 102)) == (101, 102)


@pytest.mark.network
def test_a_decoder_with_no_pad_token_classifies_through_lora(kiln, published):
    write_lines(kiln.folder / "train.csv", reviews(40))
    options = ["--base", published("distilbert/distilgpt2"), "--lora.rank", "2", "--budget", "4steps"]
    kiln.here("train", "classify", "train.csv", *options, *SHORT, "--evaluate-every", "9steps")
    texts = ["Short.", "A rather longer text, at night."]
    stock = pipeline("text-classification", model=str(kiln.folder / "run/model"))(texts, batch_size=2)
    for ours, expected in zip(lmkiln.predict(kiln.folder / "run", texts, probabilities=True), stock, strict=True):
        assert ours["probabilities"][expected["label"]] == pytest.approx(expected["score"], abs=1e-4)


def test_a_t5_with_an_output_layer_of_its_own_keeps_it_when_tokens_are_added(tmp_path):
    config = T5Config(vocab_size=20, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2, tie_word_embeddings=False)
    stock = T5ForConditionalGeneration(config).eval()
    ids = torch.tensor([[3, 4, 5]])
    stock.lm_head.weight = torch.nn.Parameter(torch.randn(20, 8))
    stock.save_pretrained(tmp_path / "base")
    place = str(tmp_path / "base")
    grown, _ = load_model(place, config_of_kind(place, ENCODER_DECODER), ENCODER_DECODER, vocab_size=24)
    grown.save_pretrained(tmp_path / "grown")
    for model in (grown, T5ForConditionalGeneration.from_pretrained(tmp_path / "grown")):
        logits, wanted = (each(input_ids=ids, decoder_input_ids=ids).logits for each in (model, stock))
        torch.testing.assert_close(logits[..., :20], wanted)
