import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TINY, read_json, sentences, write_lines
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

import lmkiln
from lmkiln.data.tokenizers.tokenizer import SPLIT_PATTERN, TextTokenizer, _split_at_spaces

AWKWARD = [
    *" \t\r\n\x0b\x0c\x1c\x85\xa0\u2028",
    "The",
    " the",
    "'s",
    "'",
    ".",
    "12",
    "é",
    "e\u0301",
    "हिन्दी",
    "<|endoftext|>",
]


@pytest.fixture(scope="module")
def ours_and_stock(reference):
    return TextTokenizer(reference / "model"), AutoTokenizer.from_pretrained(reference / "model")


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(text=st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), max_size=20).map("".join))
def test_any_text_survives_and_gets_the_ids_that_stock_transformers_gives(ours_and_stock, text):
    ours, stock = ours_and_stock
    ids = np.frombuffer(ours.encode([text])[0], ours.dtype).tolist()
    assert ids == stock(text)["input_ids"] and ours.decode(ids) == text and ours.end_id not in ids


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(ending=st.lists(st.sampled_from([" ", " ", "\n", "\n", "The", ".", "'s", "1"]), max_size=20).map("".join))
def test_long_plain_text_splits_as_the_pattern_does(ending):
    text = "word " * 200 + "word" + ending
    pattern = pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated")
    in_pieces = [match for piece in _split_at_spaces(text) for match, _ in pattern.pre_tokenize_str(piece)]
    assert in_pieces == [match for match, _ in pattern.pre_tokenize_str(text)]


def test_ten_lines_get_a_smaller_vocabulary(tmp_path):
    prepared = lmkiln.prepare("causal", write_lines(tmp_path / "ten.txt", sentences(10)), vocab_size=5000)
    assert 257 < prepared["vocab_size"] < 400


def test_an_imported_tokenizer_reports_its_unknown_rate(tmp_path, text, capsys):
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "a": 1}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write_lines(tmp_path / "ab.txt", ["a b " * 200])
    prepared = lmkiln.prepare("causal", tmp_path / "ab.txt", tokenizer=tmp_path / "tokenizer.json")
    assert prepared["ledger"]["unknown_tokens"] == 200 and "unknown token" in capsys.readouterr().err


def test_permuted_ids_are_refused_before_training(reference, text, tmp_path):
    other = shutil.copytree(reference / "model", tmp_path / "other")
    content = read_json(other / "tokenizer.json")
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(content), encoding="utf-8")
    with pytest.raises(lmkiln.InputError, match="gives other ids"):
        lmkiln.prepare("causal", text, base=reference, tokenizer=other)


def test_token_files_need_their_tokenizer(tmp_path):
    np.arange(1000, dtype="<u2").tofile(tmp_path / "train.bin")
    with pytest.raises(lmkiln.InputError, match="Name the one that wrote it"):
        lmkiln.prepare("causal", tmp_path / "train.bin")
    with pytest.raises(lmkiln.InputError, match=r"token id 257, but .* only 257"):
        lmkiln.prepare("causal", tmp_path / "train.bin", tokenizer="bytes")


@pytest.mark.network
def test_a_published_tokenizer_is_used_and_after_prepare_needs_no_network(kiln, text, published):
    arguments = ["causal", text, *TINY, "--budget", "2steps", "--tokenizer", published("distilbert/distilgpt2")]
    kiln("prepare", *arguments)
    kiln("train", *arguments, "--out", "run", HF_HUB_OFFLINE="1", HF_HOME=kiln.folder / "nothing")
    assert AutoTokenizer.from_pretrained(kiln.folder / "run/model")("Hello world")["input_ids"] == [15496, 995]
