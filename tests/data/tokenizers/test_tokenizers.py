import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TINY, read_json, sentences, write_lines
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

import lmkiln
from lmkiln.data.tokenizers.tokenizer import SPLIT_PATTERN, TextTokenizer
from lmkiln.data.tokenizers.word_table import word_edges

AWKWARD = [
    *" \t\r\n\x0b\x0c\x1c\x85\xa0\u1680\u2028\u3000\0",
    "incomprehensibilities",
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


TEXTS = st.lists(st.lists(st.sampled_from([*AWKWARD, " ", " ", "\n"]), max_size=20).map("".join), max_size=4)


@settings(derandomize=True, deadline=None, max_examples=600, database=None)
@given(texts=TEXTS)
def test_words_split_as_the_pattern_does(texts):
    joined = "".join(texts).encode()
    edges = word_edges(np.frombuffer(joined, np.uint8), np.cumsum([0, *(len(text.encode()) for text in texts)]))
    words = [joined[start:end].decode() for start, end in pairwise(edges)]
    pattern = pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated")
    in_words, in_texts = ([x for text in each for x, _ in pattern.pre_tokenize_str(text)] for each in (words, texts))
    assert in_words == in_texts


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(texts=TEXTS)
def test_many_texts_at_once_get_the_ids_that_stock_transformers_gives(ours_and_stock, texts):
    ours, stock = ours_and_stock
    texts = [*texts, " ".join(sentences(100)), *texts]
    assert ours.ids(texts) == stock(texts)["input_ids"]


def test_a_full_table_of_words_gives_the_same_ids(reference, ours_and_stock, monkeypatch):
    monkeypatch.setattr("lmkiln.data.tokenizers.word_table._SLOT_BITS", 2)
    monkeypatch.setattr("lmkiln.data.tokenizers.word_table._MOST_BYTES", 10_000)
    ours = TextTokenizer(reference / "model")
    for seed in range(5):
        words = np.random.default_rng(seed).integers(1, 20, 300)
        text = " ".join("ab"[seed % 2] * 15 + "c" * size if size < 3 else "d" * size for size in words)
        text += "".join(f" {chr(97 + seed)}{chr(97 + n % 26)}{chr(97 + n // 26)}" for n in range(50))
        assert ours.ids([text]) == ours_and_stock[1]([text])["input_ids"]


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
