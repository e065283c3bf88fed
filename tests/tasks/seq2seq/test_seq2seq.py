import json

import pytest
import sacrebleu
from support import (
    TINY,
    TRANSLATOR,
    assert_card_runs,
    assert_same_run,
    metrics,
    read_json,
    toy_pairs,
    write_lines,
    write_pairs,
)
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import lmkiln

TEST = toy_pairs(7, seed=5)


def test_each_language_asked_for_is_the_one_given(translator):
    for language in ("de", "fr"):
        assert lmkiln.generate(translator, TEST["en"], target_language=language) == TEST[language]
    summary = read_json(translator / "summary.json")
    assert summary["valid_bleu"] == pytest.approx((summary["valid_bleu_en-de"] + summary["valid_bleu_en-fr"]) / 2)
    assert summary["valid_bleu"] >= max(row.get("valid_bleu", 0) for row in metrics(translator)) > 90
    with pytest.raises(lmkiln.InputError, match=r"any-hi.*It has: en-de, en-fr"):
        lmkiln.generate(translator, "The cat", target_language="hi")
    with pytest.raises(lmkiln.InputError, match="Choose with --target-language"):
        lmkiln.generate(translator, "The cat")


def test_stock_transformers_translates_by_the_card_and_by_default(kiln, translator):
    assert assert_card_runs(kiln, translator, TEST["en"][0]) == TEST["de"][0]
    tokenizer, model = (kind.from_pretrained(translator / "model") for kind in (AutoTokenizer, AutoModelForSeq2SeqLM))
    output = model.generate(**tokenizer(TEST["en"], padding=True, return_tensors="pt"))
    assert tokenizer.batch_decode(output, skip_special_tokens=True) == TEST["de"]


def test_a_killed_run_ends_on_the_same_weights(kiln, translator):
    write_pairs(kiln.folder, "train", 600)
    kiln("train", "seq2seq", *TRANSLATOR, fault="at_step([133], lambda _: first_time() and kill())")
    assert_same_run(kiln.folder / "run", translator)


def test_batches_have_little_padding_and_labels_are_shifted_once(translator):
    rows = list(lmkiln.batches(translator, steps="0:60"))
    real = sum(sum(row["attention_mask"]) + sum(label >= 0 for label in row["labels"]) for row in rows)
    assert real > 0.9 * sum(len(row["input_ids"]) + len(row["labels"]) for row in rows)
    for row in rows:
        target = [label for label in row["labels"] if label >= 0]
        assert row["decoder_input_ids"][1 : len(target)] == target[:-1]


def test_line_i_answers_line_i_whatever_the_batch(kiln, translator):
    lines = [TEST["en"][0], "", "Zebras!", "cat " * 400, TEST["en"][1]]
    finished = kiln(
        "generate", translator, "--target-language", "de", "--max-new-tokens", "30", input="\n".join(lines).encode()
    )
    outputs = finished.stdout.splitlines()
    assert (outputs[0], outputs[1], outputs[4]) == (TEST["de"][0], "", TEST["de"][1]) and len(outputs) == 5
    assert "Inputs truncated to the model's 256 tokens: 1" in finished.stderr
    odd = ["Zebras!", "The the the the the the the the the owl owl.", "x"]
    for search in ({"greedy": True}, {"beams": 3}):
        alone, together = (
            lmkiln.generate(translator, odd, target_language="de", batch_size=n, **search) for n in (1, 8)
        )
        assert alone == together


def test_search_options_and_scores_of_given_pairs(translator, tmp_path, capsys):
    def generate(text, **options):
        return lmkiln.generate(translator, text, target_language="de", **options)

    source = TEST["en"][0]
    right = TEST["de"][0]
    best = generate(source, n_best=3, length_penalty=0)
    assert (
        best["texts"][0] == right
        and len(set(best["texts"])) == 3
        and best["scores"] == sorted(best["scores"], reverse=True)
    )
    scored = generate([source, source], score=write_lines(tmp_path / "targets", [right, TEST["fr"][0]]))
    assert (
        scored[0]["log_probability"] == pytest.approx(best["scores"][0], abs=1e-3) and scored[1]["log_probability"] < -5
    )
    assert generate(source, n_best=2)["scores"][0] == pytest.approx(best["scores"][0] / scored[0]["tokens"], abs=1e-3)
    repeating = "The cat sees the cat on the hill."
    assert generate(repeating).count(" tac") == 2 and generate(repeating, no_repeat_ngram=2).count("eht tac") < 3
    assert generate(repeating, no_repeat_ngram=1).count(" tac") == 1
    assert right.startswith(generate(source, max_new_tokens=2)) and "Outputs truncated" in capsys.readouterr().err
    with pytest.raises(lmkiln.InputError, match="the input has 1, and --score has 2"):
        generate(source, score=tmp_path / "targets")


def test_evaluate_and_score_are_sacrebleus_on_raw_text(kiln, translator):
    files = write_pairs(kiln.folder, "test", 7, seed=5)
    references = [[line.replace("eht", "sad", 1) for line in TEST["de"]], [line[:-9] + "," for line in TEST["de"]]]
    names = [write_lines(kiln.folder / f"reference{number}.de", lines) for number, lines in enumerate(references)]
    scores = kiln.here("evaluate", translator, "--source", files["en"], "--references", *names, "--json").json
    assert 10 < scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(TEST["de"], references).score) != 100
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(TEST["de"], references).score)
    assert scores["bleu_signature"].startswith("nrefs:2|case:mixed|eff:no|tok:13a")
    again = kiln.here("score", "--metric", "bleu", "--hypotheses", files["de"], "--references", *names, "--json").json
    assert again == {"bleu": scores["bleu"], "bleu_signature": scores["bleu_signature"]}
    assert "test.de has 7, one has 1" in kiln.refusal(
        "score", "--hypotheses", "test.de", "--references", write_lines(kiln.folder / "one", ["x"]).name
    )


def test_a_new_language_gets_a_tag_and_early_stopping_keeps_the_best(kiln, translator):
    pairs = toy_pairs(80)
    write_lines(kiln.folder / "a", pairs["en"])
    write_lines(kiln.folder / "b", ["हिंदी में " + line for line in pairs["fr"]])
    write_lines(kiln.folder / "a2", TEST["en"])
    write_lines(kiln.folder / "b2", ["qqq zzz"] * 7)
    data = ["--source", "en=a", "--target", "hi=b", "--valid-source", "a2", "--valid-target", "b2", "--add-vocab", "20"]
    options = ["--budget", "900steps", "--evaluate-every", "5steps", "--patience", "2", "--out", "run", "--json"]
    summary = kiln.here("train", "seq2seq", *data, "--base", translator, *options).json
    assert summary["stopped_early"] and summary["steps"] < 300
    assert summary["valid_loss"] <= min(
        summary["initial_valid_loss"], *(row.get("valid_loss", 99) for row in metrics(kiln.folder / "run"))
    )
    before, after = (AutoTokenizer.from_pretrained(run / "model") for run in (translator, kiln.folder / "run"))
    assert before.get_vocab().items() < after.get_vocab().items() and 10 < len(after) - len(before) <= 21
    ids = after("हिंदी में")["input_ids"]
    assert len(ids) < len(before("हिंदी में")["input_ids"]) / 2 and after.decode(ids[:-1]) == "हिंदी में"
    assert next(lmkiln.batches(kiln.folder / "run"))["decoder_input_ids"][0] == after.convert_tokens_to_ids("<2hi>")


def test_summaries_need_no_language_and_keep_long_sources(kiln):
    rows = [
        {"article": f"{number} " + "word " * (number % 50 + 1), "highlights": f"about {number % 3}"}
        for number in range(100)
    ]
    write_lines(kiln.folder / "news.jsonl", map(json.dumps, rows))
    summary = kiln.here(
        "train",
        "seq2seq",
        "news.jsonl",
        *TINY,
        "--model.arch",
        "bart",
        "--budget",
        "150steps",
        "--out",
        "run",
        "--json",
    ).json
    assert summary["ledger"]["truncated"] > 10 and not summary["ledger"]["dropped"] and summary["valid_rouge_l"] > 30
    assert lmkiln.evaluate(kiln.folder / "run", kiln.folder / "news.jsonl")["rouge_1"] > 30


def test_unequal_files_are_refused_and_bad_pairs_are_counted(tmp_path):
    files = write_pairs(tmp_path, "train", 20)
    short = write_lines(tmp_path / "short.de", toy_pairs(19)["de"])
    with pytest.raises(lmkiln.InputError, match=r"train\.en has 20, .*short\.de has 19"):
        lmkiln.prepare("seq2seq", source=files["en"], target=short)
    pairs = [("a", ""), ("", "b"), ("x " * 300, "y " * 300), ("x", "y " * 40), ("one\u2028line", "eine\x0cZeile")]
    for side, code in enumerate(("en", "de")):
        write_lines(files[code], [pair[side] for pair in pairs])
    ledger = lmkiln.prepare("seq2seq", source=files["en"], target=files["de"], tokenizer="bytes")["ledger"]
    assert (ledger["read"], ledger["kept"], ledger["dropped"]) == (5, 1, {"empty": 2, "too_long": 1, "unequal": 1})


def test_tables_and_translation_objects_give_the_same_tokens_as_files(tmp_path):
    files = write_pairs(tmp_path, "train", 20)
    lines = toy_pairs(20)
    rows = [dict(zip(lines, row, strict=True)) for row in zip(*lines.values(), strict=True)]
    nested = write_lines(tmp_path / "a.jsonl", (json.dumps({"id": 1, "translation": row}) for row in rows))
    table = write_lines(tmp_path / "a.tsv", ["source\ttarget", *(f"{row['en']}\t{row['fr']}" for row in rows)])
    languages = {"source_language": "en", "target_language": "fr", "tokenizer": "bytes"}
    expected = lmkiln.prepare("seq2seq", source=files["en"], target=files["fr"], tokenizer="bytes")["tokens"]
    assert [lmkiln.prepare("seq2seq", file, **languages)["tokens"] for file in (nested, table)] == [expected] * 2
    with pytest.raises(lmkiln.InputError, match="several languages"):
        lmkiln.prepare("seq2seq", nested)
    with pytest.raises(lmkiln.InputError, match="en-vi, which is not one of the training data's: en-fr"):
        lmkiln.prepare("seq2seq", table, valid_source=files["en"], valid_target=f"vi={files['fr']}", **languages)
