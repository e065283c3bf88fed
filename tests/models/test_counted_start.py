import numpy as np
import pytest
import torch
from support import metrics, read_json, sentences, train_here, write_lines, write_pairs

from lmkiln.config.plan import Shape
from lmkiln.models.builder import new_model
from lmkiln.models.configs import new_config
from lmkiln.models.counted_start import start_decoder, start_encoder, start_translator
from lmkiln.tasks.kinds import DECODER, ENCODER, ENCODER_DECODER

SHAPE = Shape(arch="qwen3", layers=1, width=64, heads=2, mlp=64, context=16, vocab_size=60, parameters=0)


@pytest.mark.parametrize("fields", [{}, {"num_key_value_heads": 1}])
def test_a_stock_decoder_predicts_the_counted_pairs_and_looks_back(fields):
    ids = np.random.default_rng(0).choice([1, 7], 40_000, p=[0.75, 0.25]).cumsum() % 50
    model = new_model(new_config(SHAPE, None, fields, DECODER), tuned=True, seed=0, kind=DECODER)
    start_decoder(model, [ids.astype(np.uint16)], seed=0)
    model.set_attn_implementation("eager")
    output = model(torch.tensor([[*ids[:9], 20]]), output_attentions=True)
    probabilities = output.logits[0, -1].softmax(0)
    assert abs(probabilities[21] - 0.75) < 0.1 and abs(probabilities[27] - 0.25) < 0.1
    assert output.attentions[0][0, 0, -1, -3:].sum() > 0.5


def test_a_stock_encoder_fills_a_gap_from_its_neighbours():
    ids = 5 + np.random.default_rng(0).choice([1, 7], 40_000, p=[0.9, 0.1]).cumsum() % 50
    shape = SHAPE.model_copy(update={"arch": "modernbert", "layers": 2})
    model = new_model(new_config(shape, None, {}, ENCODER), tuned=True, seed=0, kind=ENCODER)
    start_encoder(model, [ids.astype(np.uint16)], seed=0)
    rows = torch.tensor(ids[:1600]).view(100, 16)
    guesses = model(rows.index_fill(1, torch.tensor(8), 2)).logits[:, 8].argmax(1)
    assert (guesses == rows[:, 8]).float().mean() > 0.5


def test_a_stock_translator_starts_by_reading_the_same_place_in_the_source():
    sources = np.random.default_rng(0).integers(5, 30, (2000, 12))
    shape = SHAPE.model_copy(update={"arch": "mbart", "decoder_layers": 1})
    model = new_model(new_config(shape, None, {}, ENCODER_DECODER), tuned=True, seed=0, kind=ENCODER_DECODER)
    start_translator(model, [(ids.tolist(), (ids + 25).tolist()) for ids in sources], seed=0)
    model.set_attn_implementation("eager")
    rows = torch.tensor(sources[:50])
    output = model(rows, decoder_input_ids=rows + 25, output_attentions=True)
    assert output.cross_attentions[0][:, 0, 6].mean(0).argmax() == 6
    assert output.encoder_attentions[0][:, :, 6].mean(0).argmax(1).tolist() == [5, 7]


def test_words_start_nearest_to_their_translations():
    sources = np.random.default_rng(0).integers(5, 30, (2000, 6))
    shape = SHAPE.model_copy(update={"arch": "mbart", "decoder_layers": 1})
    model = new_model(new_config(shape, None, {}, ENCODER_DECODER), tuned=True, seed=0, kind=ENCODER_DECODER)
    start_translator(model, [(ids.tolist(), (ids + 25).tolist()) for ids in sources], seed=0)
    vectors = model.model.shared.weight
    assert (vectors[5:30] @ vectors[30:55].T).argmax(1).tolist() == list(range(25)) and vectors[55:].norm(dim=1).all()


@pytest.mark.parametrize("task", ["causal", "masked", "seq2seq"])
def test_a_short_run_learns_more_from_it(tmp_path, monkeypatch, task):
    text = write_lines(tmp_path / "text.txt", sentences(12_000))
    files = write_pairs(tmp_path, "train", 3000)
    data = {"source": files["en"], "target": files["de"]} if task == "seq2seq" else {"tokenizer": "bytes"}
    options = {**data, "model": {"layers": 1, "width": 64}, "budget": "25steps", "batch_tokens": 1024}
    sources = [] if task == "seq2seq" else [text]
    counted = train_here(task, *sources, **options, out=tmp_path / "counted")
    assert read_json(counted / "plan.json")["bigram_tokens"] > 25 * 1024
    monkeypatch.setattr("lmkiln.planning.planner.Planner._counted_tokens", lambda *_: 0)
    plain = train_here(task, *sources, **options, out=tmp_path / "plain")
    assert sum(row["loss"] for row in metrics(counted)) < 0.97 * sum(row["loss"] for row in metrics(plain))
