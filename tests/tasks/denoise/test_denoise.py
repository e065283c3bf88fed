import gzip
import re
from collections import Counter

import numpy as np
import pytest
from support import TINY, read_json, sentences, toy_pairs, write_lines, write_pairs
from transformers import AutoTokenizer

import lmkiln
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.data.tokenizers.trainer import train_tokenizer
from lmkiln.data.tokenizers.words import Words
from lmkiln.tasks.denoise.noise import Infilling, SpanCorruption
from lmkiln.tasks.kinds import ENCODER_DECODER

HINDI = [f"{number} बिल्ली बगीचे में कुत्ते को देखती है। क़लम ज़रूरी है।" for number in range(40)]
VIETNAMESE = [f"{number} Mặc dù chúng tôi đau buồn, con mèo nhìn thấy con chó." for number in range(1280)]


def targets(row):
    return [label for label in row["labels"] if label >= 0]


def test_languages_are_sampled_by_temperature_and_survive_the_round_trip(kiln):
    write_lines(kiln.folder / "texts/train.hi", HINDI)
    (kiln.folder / "texts/train.vi.gz").write_bytes(gzip.compress("\r\n".join(VIETNAMESE).encode()))
    write_pairs(kiln.folder, "pairs", 40)
    options = [*TINY, "--data.length", "64", "--batch-tokens", "1024", "--budget", "1epochs", "--out", "run", "--json"]
    summary = kiln.here("train", "denoise", "texts", "--source", "pairs.en", "--target", "pairs.de", *options).json
    tokenizer = AutoTokenizer.from_pretrained(kiln.folder / "run/model")
    seen = Counter()
    lines = {"<2hi>": HINDI, "<2vi>": VIETNAMESE, "<2de>": toy_pairs(40)["de"]}
    for row in lmkiln.batches(kiln.folder / "run"):
        tag = tokenizer.convert_ids_to_tokens(row["decoder_input_ids"][0])
        seen[tag] += 1
        assert tokenizer.decode(targets(row)[:-1]) in lines[tag]
        assert (tokenizer.mask_token_id in row["input_ids"]) == (tag != "<2de>")
    assert seen["<2vi>"] / seen["<2hi>"] == pytest.approx(32**0.2, rel=0.05) and "valid_loss_vi" in summary
    assert len(tokenizer(" बिल्ली")["input_ids"]) == 2

    write_lines(kiln.folder / "a", VIETNAMESE[:40])
    kiln.here(
        "train",
        "seq2seq",
        "--source",
        "vi=a",
        "--target",
        "texts/train.hi",
        "--base",
        "run",
        "--budget",
        "2steps",
        "--out",
        "tuned",
    )
    assert read_json(kiln.folder / "tuned/plan.json")["model"]["width"] == 32
    assert AutoTokenizer.from_pretrained(kiln.folder / "tuned/model").get_vocab() == tokenizer.get_vocab()


def test_sentinels_are_distinct_and_source_with_target_gives_back_a_long_document(kiln):
    text = "".join(line + "\n" for line in sentences(12))
    write_lines(kiln.folder / "book.txt", sentences(12))
    options = [
        "--model.arch",
        "t5",
        "--tokenizer",
        "bytes",
        "--data.documents",
        "file",
        "--data.no-shuffle",
        "--data.length",
        "64",
    ]
    kiln.here("train", "denoise", "book.txt", *TINY, *options, "--budget", "1epochs", "--out", "run")
    tokenizer = AutoTokenizer.from_pretrained(kiln.folder / "run/model")
    restored = ""
    for row in lmkiln.batches(kiln.folder / "run"):
        source, target = (
            tokenizer.decode(ids[:-1]) for ids in (row["input_ids"][: sum(row["attention_mask"])], targets(row))
        )
        spans = re.findall(r"(<extra_id_\d+>)([^<]+)", target)
        assert [name for name, _ in spans] == [f"<extra_id_{number}>" for number in range(len(spans))] and spans
        for name, span in spans:
            source = source.replace(name, span)
        restored += source
    assert restored == text


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    train_tokenizer(sentences(50), 270, ENCODER_DECODER.tokenizer, "bpe", False, folder)
    return TextTokenizer(folder)


def test_infilling_hides_whole_words_in_spans_of_the_mean_length(tokenizer):
    words = [word for line in sentences(400) for word in line[:-1].lower().split()[1:]]
    (ids,) = tokenizer.ids([" " + " ".join(words)])
    noise = Infilling(Words(tokenizer), tokenizer.mask_id, 0.35, 3.5, False)
    source, target = noise(ids, (0,))
    left = tokenizer.decode(source, keep_special=True).replace("<mask>", " ").split()
    assert target == ids and set(left) <= set(words) and len(left) / len(words) == pytest.approx(0.65, abs=0.04)
    assert noise(ids, (0,))[0] == source != noise(ids, (1,))[0]
    units = Words(tokenizer).starts(np.array(ids)).sum()
    assert 0.35 * units / source.count(tokenizer.mask_id) == pytest.approx(3.5, rel=0.12)


def test_a_documents_sentences_are_shuffled(tokenizer):
    lines = [" " + line for line in sentences(30)]
    source, _ = Infilling(Words(tokenizer), tokenizer.mask_id, 0.001, 1, True)(tokenizer.ids(["".join(lines)])[0], (0,))
    places = [tokenizer.decode(source).find(line) for line in lines]
    assert sum(place >= 0 for place in places) >= 28 and places != sorted(places)


@pytest.mark.parametrize("count", [1, 2, 3, 50, 3000])
def test_span_corruption_loses_nothing_at_any_length(count):
    ids = list(range(count))
    for key in range(20):
        source, target = SpanCorruption(range(-100, 0), 0.5, 3)(ids, (key,))
        assert sorted(token for token in source + target if token >= 0) == ids
        assert [token for token in source if token < 0] == [token for token in target if token < 0]
