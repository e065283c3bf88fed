import gzip
import json
import random
import re
import shutil

import pyarrow.parquet
import pytest
from rouge_score.rouge_scorer import RougeScorer
from support import ROOT, TINY_OPTIONS, read_json, sentences, train_here, write_lines
from transformers import AutoTokenizer

import lmkiln
from lmkiln.config import limits
from lmkiln.data.reading import compression, csv_rows, lines, parquet, sizes
from lmkiln.data.tokenizers import trainer as tokenizer_training
from lmkiln.data.tokenizers.chat_renderer import Renderer
from lmkiln.data.tokenizers.chat_template import ChatFormat, Message
from lmkiln.data.tokenizers.needs import PLAIN
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.scoring.texts import text_metrics

LONG = " ".join(sentences(200)) * 150  # Over a million characters.
MODERATE = LONG[:40_000]
ROWS = {
    "Characters in a record": limits.MAX_ROW_CHARACTERS,
    "Characters in a line": limits.MAX_ROW_CHARACTERS,
    "Columns": limits.MAX_COLUMNS,
    "Lines in one row": limits.MAX_ROW_LINES,
    "Values": limits.MAX_JSON_VALUES,
    "Levels": limits.MAX_NESTING,
    "A compressed file's expansion": limits.MAX_EXPANSION,
    "Bytes that": limits.FREE_EXPANSION_BYTES,
    "Bytes of markup": limits.MAX_DOCUMENT_BYTES,
    "Cells": limits.MAX_SHEET_CELLS,
    "Turns": limits.MAX_TURNS,
    "Characters in a classifier's": limits.MAX_TEXT_CHARACTERS,
    "Characters in a side": limits.MAX_DOCUMENT_CHARACTERS,
    "Characters in a text that is scored": limits.MAX_DOCUMENT_CHARACTERS,
    "Classes": limits.MAX_CLASSES,
    "Endings": limits.MAX_ENDINGS,
    "`--model.size`": limits.MAX_PARAMETERS,
    "`--model.layers`": limits.MAX_LAYERS,
    "`--model.width`": limits.MAX_WIDTH,
    "`--model.heads`": limits.MAX_HEADS,
    "`--model.context`": limits.MAX_CONTEXT,
    "`--vocab-size`": limits.MAX_VOCABULARY,
    "`--lora.rank`": limits.MAX_LORA_RANK,
    "`--batch-tokens`": limits.MAX_BATCH_TOKENS,
    "`--processes`": limits.MAX_PROCESSES,
    "`--optimizer.lr`": limits.MAX_RATE,
    "`--max-new-tokens`": limits.MAX_NEW_TOKENS,
    "`--beams`": limits.MAX_BEAMS,
    "`--batch-size`": limits.MAX_BATCH_SIZE,
    "`--no-repeat-ngram`": limits.MAX_NGRAM,
    "`--temperature`": limits.MAX_TEMPERATURE,
    "`--length-penalty`": limits.MAX_LENGTH_PENALTY,
    "Inputs in a request": limits.MAX_REQUEST_INPUTS,
    "Beams in such": limits.MAX_REQUEST_BEAMS,
    "Runs in a sweep": limits.MAX_SWEEP_RUNS,
    "Any other": limits.MAX_NUMBER,
}


def documented():
    page = (ROOT / "docs/limits.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.+) \| (\d[\d,e+]*) \|", page, re.M)
    return [(size, json.loads(limit.replace(",", ""))) for size, limit in rows]


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that is handed to a tokenizer."""
    lengths = []

    def watch(kind, name):
        method = getattr(kind, name)

        def watched(self, texts, *more):
            lengths.extend(map(len, [texts] if isinstance(texts, str) else texts))
            return method(self, texts, *more)

        monkeypatch.setattr(kind, name, watched)

    watch(TextTokenizer, "encode")
    watch(TextTokenizer, "prompt_ids")
    watch(ChatFormat, "_encode")
    return lengths


def test_the_docs_give_every_limit():
    for (size, limit), (start, expected) in zip(documented(), ROWS.items(), strict=True):
        assert size.startswith(start) and limit == expected
    assert {value for name, value in vars(limits).items() if name.isupper()} == set(ROWS.values())


def test_each_option_is_refused_past_its_documented_limit(kiln, text):
    command = ["train", "seq2seq", text, "--out", "run"]
    for size, limit in documented():
        if size.startswith("`--max-new-tokens"):
            command = ["generate", "model", "--prompt", "a"]
        for flag in re.findall(r"`(--[\w.-]+)`", size) if size.startswith("`") else ():
            number = limit + 1 if isinstance(limit, int) else 2 * limit
            over = {"--batch-ramp": f"2,{number}", "--model.set": f"n_layer={number}"}.get(flag, number)
            message = kiln.here(*command, flag, over, status=2).stderr
            assert flag in message and str(limit) in message.replace(",", "")
    assert not (kiln.folder / "run").exists()


@pytest.mark.parametrize(
    "option",
    [
        {"budget": "1e99steps"},
        {"data.limit": 10**30},
        {"data.limit": "9" * 400},
        {"model.width": 2},
        {"data.temperature": 1e-9},
    ],
)
def test_extreme_numbers_are_refused(option, text):
    with pytest.raises(lmkiln.InputError, match=f"--{next(iter(option))}: "):
        lmkiln.train("denoise", text, **option)


def test_the_narrowest_model_trains_and_a_batch_must_fit(text, tmp_path, monkeypatch):
    run = train_here("causal", text, **TINY_OPTIONS | {"model.width": 4}, budget="1step", out=tmp_path / "narrow")
    assert read_json(run / "model/config.json")["hidden_size"] == 4
    monkeypatch.setattr("lmkiln.util.machine.memory_limit", lambda: 2 * 10**9)
    with pytest.raises(lmkiln.InputError, match="smaller --batch-tokens"):
        train_here("causal", text, **TINY_OPTIONS | {"batch_tokens": 2**28}, budget="1step", out=tmp_path / "wide")


def test_generating_works_at_the_ends_of_each_range(reference):
    def generated(**options):
        return lmkiln.generate(reference, "1: The", max_new_tokens=4, **options)

    assert generated(temperature=1e-40) == generated(greedy=True, no_repeat_ngram=limits.MAX_NGRAM)
    assert generated(temperature=limits.MAX_TEMPERATURE, top_k=10**30).startswith("1: The")
    for penalty in (-limits.MAX_LENGTH_PENALTY, limits.MAX_LENGTH_PENALTY):
        assert generated(beams=limits.MAX_BEAMS, length_penalty=penalty).startswith("1: The")


def test_a_models_own_generation_settings_change_nothing(reference, tmp_path):
    model = shutil.copytree(reference / "model", tmp_path / "model")
    file = model / "generation_config.json"
    file.write_text(json.dumps(read_json(file) | {"repetition_penalty": 50.0, "min_p": 0.9, "do_sample": True}))
    for options in ({"greedy": True}, {"beams": 2}, {"seed": 1}):
        found, expected = (lmkiln.generate(x, "1: The", max_new_tokens=30, **options) for x in (model, reference))
        assert found == expected


def records_of(path, content, **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [record["text"] for record in lmkiln.records(path, data=options)]


def test_columns_are_counted_outside_quotes(tmp_path):
    commas = "a," * limits.MAX_COLUMNS
    assert records_of(tmp_path / "a.csv", f'id,text\n1,"{commas}\n{commas}"\n') == [f"{commas}\n{commas}"]
    assert records_of(tmp_path / "b.tsv", f"id\ttext\n1\t{commas}\n") == [commas]
    for content in (f"text,{commas}\n", f"id,text\n1,ok\n{commas}\n", f'id,text\n1,ok\n"1",{commas}\n'):
        with pytest.raises(lmkiln.InputError, match="limit of 100,000 columns"):
            records_of(tmp_path / "c.csv", content)


def test_an_open_quote_is_followed_only_so_far_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_rows, "MAX_ROW_LINES", 50)
    with pytest.raises(lmkiln.InputError, match="line 2: a quote is not closed within the limit of 50 lines"):
        records_of(tmp_path / "a.csv", 'id,text\n1,"open\n' + "2,b\n" * 60)

    unread = csv_rows._Parser._unread
    seen = []
    monkeypatch.setattr(csv_rows._Parser, "_unread", lambda self: (seen.append(x) or x for x in unread(self)))
    content = "id,text\n1,first\n" + '2","open\n' * 40 + "3,last\n"
    assert records_of(tmp_path / "b.csv", content, skip_damaged=True) == ["first", "last"]
    assert len(seen) < 200


def test_json_values_are_counted_outside_strings(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_JSON_VALUES", 100)
    text = '",[{\\' * 100
    assert records_of(tmp_path / "a.jsonl", json.dumps({"text": text})) == [text]
    record = json.dumps({"text": "a", "more": [{}] * 100})
    for name, content in (("b.jsonl", record), ("c.json", f"[{record}]"), ("d.json", f"[{record[:-2]}")):
        with pytest.raises(lmkiln.InputError, match=r"line 1: .* JSON values"):
            records_of(tmp_path / name, content)


def test_a_file_may_expand_only_so_far(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "FREE_EXPANSION_BYTES", 10_000)
    assert records_of(tmp_path / "a.txt.gz", gzip.compress(MODERATE.encode())) == [MODERATE + "\n"]
    with pytest.raises(lmkiln.InputError, match=r"b\.txt\.gz.*expands more than the limit of 500 times"):
        records_of(tmp_path / "b.txt.gz", gzip.compress(b"a\n" * 10**6))


@pytest.mark.parametrize("size", [1500, 50_000])
def test_a_parquet_cell_has_the_limit_of_a_record(size, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_ROW_CHARACTERS", 1000)
    file = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"text": ["one", "a" * size, "two"]}), file, row_group_size=1)
    with pytest.raises(lmkiln.InputError, match="row 2: the record is longer than the limit"):
        list(lmkiln.records(file))
    assert list(lmkiln.records(file, data={"skip_damaged": True})) == [{"text": "one"}, {"text": "two"}]


def test_inputs_past_their_limits_are_refused(reference, encoder, chatter, tmp_path, monkeypatch):
    file = write_lines(tmp_path / "long.txt", ["short", LONG * 2])
    with pytest.raises(lmkiln.InputError, match="Line 2 is longer than the limit of 1,000,000"):
        lmkiln.score(hypotheses=file, references=file)
    with pytest.raises(lmkiln.InputError, match="to fill is longer than the limit of 1,000,000"):
        lmkiln.predict(encoder, LONG + " [MASK]")
    with pytest.raises(lmkiln.InputError, match="limit of 100,000 turns"):
        lmkiln.generate(chatter, [{"role": "user", "content": "a"}] * (limits.MAX_TURNS + 1))
    question = {"ctx": "a", "endings": ["b"] * (limits.MAX_ENDINGS + 1), "label": 0}
    with pytest.raises(lmkiln.InputError, match="limit of 1,000 endings"):
        lmkiln.evaluate(reference, write_lines(tmp_path / "choices.jsonl", [json.dumps(question)]))
    monkeypatch.setattr(lines, "MAX_ROW_CHARACTERS", len(LONG))
    with pytest.raises(lmkiln.InputError, match="line 2 is longer than the limit"):
        lmkiln.generate(reference, input=file, max_new_tokens=1)


@pytest.mark.parametrize("kind", ["bpe", "unigram", "wordpiece"])
def test_a_cut_text_keeps_the_ids_of_the_whole(kind, tmp_path):
    tokenizer_training.train_tokenizer(sentences(200), 400, PLAIN, kind, False, tmp_path)
    tokenizer = TextTokenizer(tmp_path)
    for text in (MODERATE, MODERATE.replace(" ", ""), MODERATE[:5000].replace(" ", " " * 40), "naïve 東京" * 4000):
        (whole,) = tokenizer.ids([text])
        for count in (1, 300):
            assert tokenizer.first_ids([text], count) == [whole[:count]]
            assert tokenizer.ids([tokenizer.end_of(text, count)])[0][-count:] == whole[-count:]


def test_no_command_tokenizes_text_that_it_cuts(reference, classifier, translator, chatter, tokenized, tmp_path):
    few = {"max_new_tokens": 3, "greedy": True}
    found, expected = lmkiln.generate(reference, [LONG, LONG[-2000:]], **few)
    assert found == LONG[:-2000] + expected
    found, expected = lmkiln.generate(chatter, [LONG, LONG[-30_000:]], **few)
    assert found == expected
    found, expected = lmkiln.generate(translator, [LONG, LONG[:5000]], target_language="de", **few)
    assert found == expected
    found, expected = lmkiln.predict(classifier, [LONG, LONG[:5000]], probabilities=True)
    assert found == expected
    question = {"ctx": LONG, "endings": [LONG, *["q z"] * 9], "label": 0}
    choices = write_lines(tmp_path / "choices.jsonl", [json.dumps(question)])
    assert lmkiln.evaluate(reference, choices)["accuracy_norm"] == 1

    def loss(reply):
        file = write_lines(tmp_path / "chat.jsonl", [json.dumps({"prompt": "Say cat", "response": reply})])
        return lmkiln.evaluate(chatter, file, data={"length": 64})["loss"]

    assert loss(LONG) == loss(LONG[:1000])
    assert 0 < max(tokenized) < 50_000


def test_many_turns_are_rendered_only_a_few_times(chatter, tmp_path, monkeypatch):
    render = Renderer.render
    calls = []
    monkeypatch.setattr(Renderer, "render", lambda *given, **named: calls.append(1) or render(*given, **named))
    turns = [{"role": "user", "content": "Say owl"}, {"role": "assistant", "content": "The owl."}] * 2000

    def loss(messages):
        file = write_lines(tmp_path / "chat.jsonl", [json.dumps({"messages": messages})])
        return lmkiln.evaluate(chatter, file, data={"length": 64})["loss"]

    assert loss(turns) == loss(turns[:40])
    found, expected = lmkiln.generate(chatter, [turns[:-1], turns[:999]], greedy=True, max_new_tokens=4)
    assert found == expected and len(calls) < 40


@pytest.mark.parametrize("written", ["message['content']", "message['content'] | trim", "message['content'] | upper"])
def test_replies_are_found_however_the_template_writes_them(written, chatter, tmp_path):
    folder = shutil.copytree(chatter / "model", tmp_path / "model")
    stock = AutoTokenizer.from_pretrained(folder)
    template = stock.chat_template.replace("message['content']", f"({written})")
    (folder / "chat_template.jinja").write_text(template)
    replies = ["1", " The owl. \n", "", "The cat."]
    messages = [each for reply in replies for each in (Message("user", "Say"), Message("assistant", reply))]
    ids, spans = ChatFormat(TextTokenizer(folder)).encode(messages, 1000)
    change = str.strip if "trim" in written else str.upper if "upper" in written else str
    assert [stock.decode(ids[start:end]) for start, end in spans] == [change(reply) + "<|end|>" for reply in replies]


def test_unigram_learns_from_a_bounded_part_of_text_without_spaces(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_training, "_LEAST_LONG_WORD_BYTES", 0)
    monkeypatch.setattr(tokenizer_training, "_LONG_WORD_BYTES_PER_TOKEN", 4)
    choose = random.Random(0).choices
    early, late = ("".join(choose(words, k=1000)) for words in (["cat", "dog", "owl"], ["zzq", "qqx", "xxz"]))
    tokenizer_training.train_tokenizer([early, late, "hen hen fox fox " * 9], 400, PLAIN, "unigram", False, tmp_path)
    tokenizer = TextTokenizer(tmp_path)
    first, second = tokenizer.ids([early, late])
    assert len(first) < len(early) / 2 and len(second) == len(late) and tokenizer.decode(second) == late


def test_long_records_are_prepared_a_part_at_a_time(kiln, monkeypatch):
    encode = TextTokenizer.encode
    at_once = []
    train = tokenizer_training._bpe
    words = []

    def watched_encode(self, texts, target=False):
        at_once.append(sum(map(len, texts)))
        return encode(self, texts, target)

    def watched_train(texts, *more):
        words.extend(len(word) for text in texts for word in text.split())
        return train(texts, *more)

    monkeypatch.setattr(TextTokenizer, "encode", watched_encode)
    monkeypatch.setattr(tokenizer_training, "_bpe", watched_train)
    monkeypatch.setattr("lmkiln.data.tokenizers.long_texts._CHARACTERS_AT_ONCE", 20_000)
    monkeypatch.setattr("lmkiln.tasks.seq2seq.reader.MAX_DOCUMENT_CHARACTERS", 10_000)
    rows = [{"source": f"{number} {'ab' * 3000} {MODERATE}", "target": "A cat."} for number in range(30)]
    write_lines(kiln.folder / "pairs.jsonl", map(json.dumps, rows))
    assert "read 30 (300 kB)" in kiln.here("prepare", "seq2seq", "pairs.jsonl", "--budget", "2steps").stderr
    assert max(at_once) < 30_000 and max(words) == 2000


def test_rouge_l_is_rouge_scores_and_takes_long_documents():
    choose = random.Random(0).choices
    for size in (1, 5, 70, 200):
        found, wanted = (" ".join(choose("abcdefgh", k=count)) for count in (size, 90))
        expected = RougeScorer(["rougeL"]).score(wanted, found)["rougeL"].fmeasure
        assert text_metrics(["rouge"], [found], [[wanted]])["rouge_l"] == pytest.approx(100 * expected)
    words = choose("abcdefgh", k=30_000)
    assert text_metrics(["rouge"], [" ".join(words[::3])], [[" ".join(words)]])["rouge_l"] == pytest.approx(50)


def test_a_value_that_parquet_stores_once_is_not_unpacked_for_hundreds_of_rows_at_a_time(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    column = pyarrow.DictionaryArray.from_arrays([0] * 1000, ["some words " * 400_000])
    parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet", store_schema=False)
    records = lmkiln.records(tmp_path / "a.parquet")
    before = pyarrow.total_allocated_bytes()
    assert len(next(records)["text"]) == 4_400_000
    assert pyarrow.total_allocated_bytes() - before < 300_000_000  # 256 rows would take 1.1 GB.
