"""A language is the same language however its code is spelt."""

import json

import pytest
import sacrebleu
from support import read_json, toy_pairs, train_here, write_lines

import lmkiln
from lmkiln.config.languages import language_of, own_code, same_language

SMALL = {"model": {"layers": 1, "width": 32}, "budget": "1steps", "tokenizer": "bytes"}
GERMAN = ["de", "DE", "deu", "ger", "de-DE", "de_DE", "deu_Latn", "de-Latn-DE"]


@pytest.mark.parametrize("code", GERMAN)
def test_each_spelling_finds_a_models_own_tag(code):
    for tags in (["en_XX", "de_DE"], ["eng_Latn", "deu_Latn"], [">>eng<<", ">>deu<<"], ["<2en>", "<2de>"]):
        assert own_code(code, tags) == tags[1]


def test_scripts_and_regions_are_told_apart():
    assert own_code("zh-TW", ["zho_Hans", "zho_Hant"]) == "zho_Hant"
    assert own_code("zh_CN", ["zho_Hans", "zho_Hant"]) == own_code("zh", ["zho_Hans", "zho_Hant"]) == "zho_Hans"
    assert same_language("pt", "pt-BR") and not same_language("pt-PT", "pt-BR")
    assert not same_language("kon", "ko")


def test_endings_that_are_words_are_no_languages():
    names = ["a.deu", "a.deu_Latn.gz", "a.zh_CN.txt", "a.src", "a.tgt", "a.ori", "a.en_raw", "a.tok"]
    assert list(map(language_of, names)) == ["deu", "deu_Latn", "zh_CN", None, None, None, None, None]


@pytest.mark.parametrize(("keys", "asked"), [(("deu_Latn", "eng_Latn"), ("en", "de")), (("de", "en"), ("eng", "ger"))])
def test_the_direction_is_the_one_asked_for(tmp_path, keys, asked):
    pairs = toy_pairs(40)
    rows = [{"translation": dict(zip(keys, each, strict=True))} for each in zip(pairs["de"], pairs["en"], strict=True)]
    data = write_lines(tmp_path / "pairs.jsonl", map(json.dumps, rows))
    run = train_here("seq2seq", data, source_language=asked[0], target_language=asked[1], out=tmp_path / "run", **SMALL)
    spellings = {n: x for x, n in read_json(run / "model/tokenizer.json")["model"]["vocab"].items()}
    assert {spellings[row["input_ids"][0]] for row in lmkiln.batches(run)} == {"T"}


def test_two_spellings_in_one_run_are_one_direction(tmp_path):
    pairs = toy_pairs(40)
    names = {"a.en": "en", "a.de": "de", "b.eng_Latn": "en", "b.deu_Latn": "de"}
    files = [write_lines(tmp_path / name, pairs[code]) for name, code in names.items()]
    run = train_here("seq2seq", source=files[::2], target=files[1::2], out=tmp_path / "run", **SMALL)
    assert [(x["source"], x["target"]) for x in read_json(run / "model/framing.json")["frames"]] == [("en", "de")]


def test_a_trained_model_takes_any_spelling(translator):
    pairs = toy_pairs(2, seed=5)
    assert lmkiln.generate(translator, pairs["en"], source_language="eng", target_language="fra_Latn") == pairs["fr"]


@pytest.mark.parametrize(
    ("hypothesis", "reference", "codes", "tokenizer"),
    [
        ("我昨天在商店买了一只水壶。", "我昨天在商店买了一个水壶。", [None, "zh", "zho_Hans", "cmn", "zh-TW"], "zh"),
        ("昨日お店でやかんを買いました。", "昨日お店でなべを買いました。", [None, "ja", "jpn_Jpan"], "char"),
        ("I saw 北京 on the old map", "I saw 北京 on the new map", [None, "eng", "kon"], "13a"),
    ],
)
def test_bleu_splits_as_the_language_needs(hypothesis, reference, codes, tokenizer):
    wanted = sacrebleu.corpus_bleu([hypothesis] * 2, [[reference] * 2], tokenize=tokenizer).score
    for code in codes:
        found = lmkiln.score(hypotheses=[hypothesis] * 2, references=[reference] * 2, target_language=code)
        assert found["bleu"] == wanted > 30


def test_long_targets_of_short_sources_are_written_whole(tmp_path):
    rows = [{"source": word, "target": f"The {word} stands at the very back of the shop."} for word in ("pot", "hat")]
    model = {"layers": 1, "width": 64, "dropout": 0}
    settings = {"tokenizer": "bytes", "budget": "100steps", "batch_tokens": 256, "patience": 0}
    run = train_here("seq2seq", rows * 20, model=model, out=tmp_path / "run", **settings)
    assert lmkiln.generate(run, "pot") == rows[0]["target"]
