import json
import math

import pytest
import torch
from support import sentences, write_lines
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln

PROMPTS = ["1: The cat", "The owl follows the hen by the", "7", "naïve 東京"]


def test_greedy_text_is_the_stock_models_in_any_batch(reference):
    tokenizer = AutoTokenizer.from_pretrained(reference / "model")
    model = AutoModelForCausalLM.from_pretrained(reference / "model")
    expected = [
        tokenizer.decode(model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=8)[0], True)
        for prompt in PROMPTS
    ]
    for size in (1, 8):
        assert lmkiln.generate(reference, PROMPTS, greedy=True, max_new_tokens=8, batch_size=size) == expected


def test_sampling_follows_its_options(reference):
    def sample(**options):
        return lmkiln.generate(reference, "1: The", max_new_tokens=20, **{"temperature": 2, **options})

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample(top_k=1) == sample(top_p=1e-6) == sample(temperature=0) == sample(greedy=True)


def test_prompts_and_outputs_may_exceed_the_context(reference, capsys):
    prompt = " ".join(sentences(60))
    assert len(lmkiln.generate(reference, prompt, greedy=True, max_new_tokens=300)) > len(prompt) + 300
    assert "longer than the context" in capsys.readouterr().err


def test_line_i_answers_line_i(kiln, reference):
    lines = kiln("generate", reference, "--greedy", input="The cat\r\n\r\nnaïve".encode()).stdout.splitlines()
    assert len(lines) == 3 and lines[0].startswith("The cat") and lines[1] == "" and lines[2].startswith("naïve")
    prompts = write_lines(kiln.folder / "in.txt", ["The cat", "", "naïve"])
    output = kiln.folder / "out.txt"
    lmkiln.generate(reference, input=prompts, output=output, greedy=True)
    assert output.read_text(encoding="utf-8").splitlines() == lines


def test_scores_are_those_of_the_stock_model(reference, tmp_path):
    lines = [*sentences(3, seed=500), "naïve 東京"]
    tokenizer = AutoTokenizer.from_pretrained(reference / "model")
    model = AutoModelForCausalLM.from_pretrained(reference / "model")
    nats = 0
    count = 0
    for line in lines:
        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(line)["input_ids"], tokenizer.eos_token_id]])
        nats = nats + model(ids, labels=ids).loss.item() * (ids.numel() - 1)
        count = count + ids.numel() - 1
    file = write_lines(tmp_path / "lines.txt", lines)
    scores = lmkiln.evaluate(reference, file, data={"documents": "line"})
    assert scores["loss"] == pytest.approx(nats / count, rel=1e-5)
    assert scores["perplexity"] == pytest.approx(math.exp(nats / count), rel=1e-4)
    assert scores["bits_per_byte"] == pytest.approx(nats / math.log(2) / len("".join(lines).encode()), rel=1e-5)
    assert lmkiln.evaluate(reference, file, data={"documents": "line", "length": 2})["loss"] != scores["loss"]
    with pytest.raises(lmkiln.InputError, match="9999 is longer than the model's context of 256"):
        lmkiln.evaluate(reference, file, data={"length": 9999})


@pytest.mark.network
def test_gpt2_has_its_known_loss_on_llmc_tokens(published, public_data):
    tokens = public_data / "llmc/tiny_shakespeare_val.bin"
    reading = {"limit": 1281, "length": 64}
    scores = lmkiln.evaluate(published("openai-community/gpt2"), tokens, data=reading)
    assert scores["tokens"] == 1280 and scores["loss"] == pytest.approx(5.325523, abs=1e-4)


def test_multiple_choice_is_scored_plainly_and_by_length(reference, tmp_path):
    right = "the dog by the river.\n2: The owl likes the hen on the hill."
    wrong = "q"
    rows = [
        {"ctx": "1: The cat sees", "endings": [wrong, right], "label": 1},
        {"ctx": "1: The cat sees", "endings": ["the dog", "dog the", "zq qz"], "label": "0"},
    ]
    file = write_lines(tmp_path / "choices.jsonl", map(json.dumps, rows))
    assert lmkiln.evaluate(reference, file).items() >= {"accuracy": 0.5, "accuracy_norm": 1.0, "examples": 2}.items()
    write_lines(file, [json.dumps(rows[0]), json.dumps(rows[1] | {"label": ""})])
    assert lmkiln.evaluate(reference, file)["examples"] == 1  # Public test sets leave their answers blank.
    write_lines(file, [json.dumps(rows[0]), json.dumps(rows[1] | {"label": 7})])
    with pytest.raises(lmkiln.InputError, match="line 2: 'label' must be"):
        lmkiln.evaluate(reference, file)
