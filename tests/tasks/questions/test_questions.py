"""Questions with choices: their layouts, and a language model's scores on them."""

import json

import pytest
import torch
from support import TINY_OPTIONS, metrics, sentences, train_here, write_lines
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import lmkiln
from lmkiln.data.reading.rows import Unusable
from lmkiln.tasks.questions.layouts import question_of

ASKED = "Question: Which?\nAnswer:"
LAYOUTS = [
    ({"question": "Which?", "choices": ["a", "b"], "answer": 1}, ASKED),
    ({"question": "Which?", "choices": ["a", "b"], "answer": "b"}, ASKED),
    ({"question": "Which?", "choices": {"text": ["a", "b"], "label": ["1", "2"]}, "answerKey": "2"}, ASKED),
    (
        {"question": {"stem": "Which?", "choices": [{"text": x, "label": x.upper()} for x in "ab"]}, "answerKey": "B"},
        ASKED,
    ),
    ({"question": "Which?", "options": {"A": "a", "B": "b"}, "answer": "B"}, ASKED),
    ({"Question": "Which?", "A": "a", "B": "b", "C": "", "ANSWER": "B"}, ASKED),
    ({"article": "Text.", "question": "Which?", "options": ["a", "b"], "answer": "B"}, f"Text.\n{ASKED}"),
    ({"support": "Text.", "question": "Which?", "distractor1": "a", "correct_answer": "b"}, f"Text.\n{ASKED}"),
    ({"goal": "Which?", "sol1": "a", "sol2": "b", "label": 1}, ASKED),
    ({"startphrase": "She takes", "ending0": "a", "ending1": "b", "label": "1"}, "She takes"),
    ({"ctx": "She takes", "endings": ["a", "b"], "label": 1.0}, "She takes"),
    ({"sentence": "Take _ now.", "option1": "a", "option2": "b", "answer": "2"}, "Take _ now."),
    ({"premise": "It fell.", "question": "cause", "choice1": "a", "choice2": "b", "label": 1}, "It fell because"),
]


@pytest.mark.parametrize(("fields", "stem"), LAYOUTS)
def test_each_layout_gives_its_question(fields, stem):
    question = question_of(fields)
    assert (question.stem, question.choices, question.right) == (stem, ["a", "b"], 1)


def test_an_answer_that_may_be_a_text_or_a_place_is_refused():
    with pytest.raises(Unusable, match="one choice's text and another's place"):
        question_of({"question": "1 + 0?", "choices": ["1", "2"], "answer": "1"})
    with pytest.raises(Unusable, match="from 0 to 1"):
        question_of({"question": "Which?", "choices": ["a", "b"], "answer": 2})


def minimal_pairs(folder):
    """Half of the pairs differ in a way that nothing decides, so that a score depends on every probability."""
    good = [line.partition(" ")[2] for line in sentences(40, seed=7)]
    bad = [" ".join(line.split()[::-1]) for line in good[:20]] + good[:20]
    groups = ["order"] * 20 + ["chance"] * 20
    rows = [{"sentence_good": a, "sentence_bad": b, "UID": c} for a, b, c in zip(good, bad, groups, strict=True)]
    return write_lines(folder / "pairs.jsonl", map(json.dumps, rows)), rows


def assert_scores(result, rows, likelihood):
    with torch.no_grad():
        right = [likelihood(f" {row['sentence_good']}") >= likelihood(f" {row['sentence_bad']}") for row in rows]
    assert (result["acc"], result["examples"]) == (sum(right) / 40, 40)
    assert result["sections"][0]["rows"] == [["chance", sum(right[20:]) / 20, 20], ["order", sum(right[:20]) / 20, 20]]


def test_a_decoder_prefers_the_likelier_sentence(tmp_path, reference):
    tokenizer, model = (kind.from_pretrained(reference / "model") for kind in (AutoTokenizer, AutoModelForCausalLM))

    def likelihood(sentence):
        ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer(sentence, add_special_tokens=False)["input_ids"]]])
        return -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)

    file, rows = minimal_pairs(tmp_path)
    assert_scores(lmkiln.evaluate(reference, file), rows, likelihood)


def test_an_encoder_masks_each_token_in_turn(tmp_path, encoder):
    tokenizer, model = (kind.from_pretrained(encoder / "model") for kind in (AutoTokenizer, AutoModelForMaskedLM))

    def likelihood(sentence):
        encoded = tokenizer(sentence, return_special_tokens_mask=True, return_tensors="pt")
        ids = encoded["input_ids"][0]
        masks = torch.eye(len(ids), dtype=torch.bool)[encoded["special_tokens_mask"][0] == 0]
        loss = model(torch.where(masks, tokenizer.mask_token_id, ids), labels=torch.where(masks, ids, -100)).loss
        return -loss.item() * len(masks)

    file, rows = minimal_pairs(tmp_path)
    assert_scores(lmkiln.evaluate(encoder, file), rows, likelihood)


@pytest.mark.parametrize("task", ["causal", "masked"])
def test_a_set_is_scored_in_each_validation_and_reported(tmp_path, text, task):
    file, _ = minimal_pairs(tmp_path)
    settings = {"questions": file, "budget": "20steps", "evaluate_every": "10steps", **TINY_OPTIONS}
    run = train_here(task, text, out=tmp_path / "run", **settings)
    found = [row["valid_acc_pairs"] for row in metrics(run) if "valid_loss" in row]
    assert len(found) == 2 and lmkiln.evaluate(run, file)["acc"] in found
    assert "Validation acc pairs" in (run / "report.html").read_text(encoding="utf-8")


def test_a_file_of_other_data_is_refused_before_training(tmp_path, text):
    with pytest.raises(lmkiln.InputError, match="not a table of questions"):
        train_here("causal", text, questions=text, out=tmp_path / "run")
