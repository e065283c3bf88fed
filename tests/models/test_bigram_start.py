import numpy as np
import torch
from support import metrics, read_json, sentences, write_lines

from lmkiln.config.plan import Shape
from lmkiln.models.bigram_start import start_from_bigrams
from lmkiln.models.building import new_model
from lmkiln.models.configs import new_config


def test_the_stock_model_predicts_the_counted_pairs():
    choices, ids = np.random.default_rng(0), [0]
    for step in choices.choice([1, 7], 40_000, p=[0.75, 0.25]):
        ids.append((ids[-1] + step) % 50)
    shape = Shape(arch="qwen3", layers=1, width=64, heads=2, mlp=64, context=8, vocab_size=60, parameters=0)
    model = new_model(new_config(shape, None, {}), tuned=True, seed=0)
    start_from_bigrams(model, [np.array(ids, np.uint16)], seed=0)
    probabilities = model(torch.tensor([[3, 20]])).logits[0, 1].softmax(0)
    assert abs(probabilities[21] - 0.75) < 0.1 and abs(probabilities[27] - 0.25) < 0.1


def test_a_run_that_repays_it_starts_well_below_chance(kiln):
    write_lines(kiln.folder / "text.txt", sentences(12_000))
    options = ["--model.layers", "1", "--model.width", "32", "--tokenizer", "bytes", "--budget", "150k-tokens"]
    kiln.here("train", "causal", "text.txt", *options, "--out", "run")
    assert read_json(kiln.folder / "run/plan.json")["bigram_tokens"] > 400_000
    assert metrics(kiln.folder / "run")[0]["loss"] < 0.5 * np.log(257)
