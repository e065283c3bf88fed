"""Each family gets the ids that its own tokenizer and model would give it."""

import json

import pytest
import sentencepiece
import torch
import transformers
from support import assert_card_runs, metrics, read_json, toy_pairs, write_lines, write_pairs

import lmkiln

LINES = toy_pairs(12)
LETTERS = sorted(set("▁".join(line for lines in LINES.values() for line in lines)) - {" "})
SHAPE = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
SHAPE |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
SHORT = ["--budget", "1epochs", "--data.no-shuffle", "--out", "run", "--json"]


def marian_tokenizer(folder):
    vocabulary = {"</s>": 0, "<unk>": 1, ">>deu<<": 2, ">>fra<<": 3}
    for side, lines in (("source", LINES["en"]), ("target", LINES["de"])):
        with (folder / f"{side}.spm").open("wb") as file:
            settings = {"vocab_size": 45, "hard_vocab_limit": False, "character_coverage": 1.0, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **settings)
        model = sentencepiece.SentencePieceProcessor(str(folder / f"{side}.spm"))
        for number in range(3, len(model)):
            vocabulary.setdefault(model.id_to_piece(number), len(vocabulary))
    (folder / "vocab.json").write_text(json.dumps(vocabulary | {"<pad>": len(vocabulary)}), encoding="utf-8")
    return transformers.MarianTokenizer(*(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json")))


def tiny(family, folder):
    """A model with random weights, whose tokenizer is set for English to German."""
    folder.mkdir()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [(piece, -1.0) for piece in special + LETTERS]
    kind = "MBart"
    start = 2
    if family == "marian":
        tokenizer = marian_tokenizer(folder)
        kind = "Marian"
        start = tokenizer.pad_token_id
    elif family == "nllb":
        vocabulary = {piece: number for number, (piece, _) in enumerate(pieces)}
        kind = "M2M100"
        tokenizer = transformers.NllbTokenizer(vocabulary, [], src_lang="eng_Latn", tgt_lang="deu_Latn")
    else:
        from transformers.models.mbart.tokenization_mbart import FAIRSEQ_LANGUAGE_CODES

        make = transformers.MBart50Tokenizer if family == "mbart50" else transformers.MBartTokenizer
        tokenizer = make(pieces + [(code, 0.0) for code in FAIRSEQ_LANGUAGE_CODES], src_lang="en_XX", tgt_lang="de_DE")
    ids = {
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "decoder_start_token_id": start,
    }
    config = getattr(transformers, f"{kind}Config")(vocab_size=len(tokenizer), **SHAPE, **ids)
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("family", ["mbart", "mbart50", "nllb", "marian"])
def test_a_family_is_trained_with_its_own_codes_and_a_new_language_gets_a_tag(kiln, family):
    tokenizer = tiny(family, kiln.folder / "base")
    files = write_pairs(kiln.folder, "train", 12)
    data = ["--source", files["en"], "--target", files["de"], "--source", files["en"], "--target", f"kw={files['de']}"]
    assert "new language tags" in kiln.here("train", "seq2seq", *data, "--base", "base", *SHORT).stderr
    expected = tokenizer(">>deu<< " * (family == "marian") + LINES["en"][0], text_target=LINES["de"][0])
    saved = transformers.AutoTokenizer.from_pretrained(kiln.folder / "run/model")
    rows = list(lmkiln.batches(kiln.folder / "run"))
    new = saved.convert_tokens_to_ids(">>kw<<" if family == "marian" else "<2kw>")
    assert new == len(tokenizer) and sum(new in row["input_ids"] + row["decoder_input_ids"] for row in rows) == 12
    row = next(row for row in rows if new not in row["input_ids"] + row["decoder_input_ids"])
    assert row["input_ids"][: sum(row["attention_mask"])] == expected["input_ids"]
    labels = expected["labels"]
    stock_input = {"mbart": labels[-1:] + labels[:-2], "marian": [tokenizer.pad_token_id, *labels[:-1]]}.get(
        family, [2, *labels[:-1]]
    )
    assert row["decoder_input_ids"][: len(stock_input)] == stock_input
    assert isinstance(lmkiln.generate(kiln.folder / "run", "The cat.", target_language="kw", max_new_tokens=3), str)
    with pytest.raises(lmkiln.InputError, match="doesn't know the language kw"):
        lmkiln.generate(kiln.folder / "base", "The cat.", source_language="en", target_language="kw")


@pytest.mark.network
@pytest.mark.slow
def test_t5_translates_by_its_prefix_and_is_tuned(kiln, published):
    base = published("google-t5/t5-small")
    assert lmkiln.generate(base, "The house is wonderful.", target_language="de") == "Das Haus ist wunderbar."
    with pytest.raises(lmkiln.InputError, match="It has: en-de, en-fr, en-ro"):
        lmkiln.generate(base, "The house", target_language="hi")
    files = write_pairs(kiln.folder, "train", 12)
    summary = kiln.here(
        "train",
        "seq2seq",
        "--source",
        files["en"],
        "--target",
        files["de"],
        "--base",
        base,
        *SHORT,
        "--budget",
        "3steps",
    ).json
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
    batch = tokenizer(
        [f"translate English to German: {line}" for line in LINES["en"]],
        text_target=LINES["de"],
        padding=True,
        return_tensors="pt",
    )
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    assert summary["initial_valid_loss"] == pytest.approx(stock(**batch).loss.item(), rel=1e-4)
    assert summary["valid_loss"] < summary["initial_valid_loss"]
    text = "The house is wonderful."
    assert assert_card_runs(kiln, kiln.folder / "run", text) == lmkiln.generate(kiln.folder.parent / "run", text)


@pytest.mark.network
def test_t5_denoises_with_its_sentinels_and_learns_the_letters_it_lacks(kiln, published):
    base = published("google-t5/t5-small")
    line = "बिल्ली बगीचे में है </s>"
    write_lines(kiln.folder / "train.hi", [f"{number} {line}" for number in range(20)])
    assert "unknown token" in kiln.here("prepare", "denoise", "train.hi", "--base", base).stderr
    summary = kiln.here(
        "train", "denoise", "train.hi", "--base", base, "--add-vocab", "40", *SHORT, "--budget", "1steps"
    ).json
    tokenizer = transformers.AutoTokenizer.from_pretrained(kiln.folder / "run/model")
    row = next(lmkiln.batches(kiln.folder / "run"))
    assert (
        not summary["ledger"]["unknown_tokens"]
        and tokenizer.decode(tokenizer(line[:-5])["input_ids"][:-1]) == line[:-5]
    )
    assert row["labels"][0] == tokenizer.convert_tokens_to_ids("<extra_id_0>") == 32099
    assert row["input_ids"].count(tokenizer.eos_token_id) == row["labels"].count(tokenizer.eos_token_id) == 1


@pytest.mark.network
@pytest.mark.slow
def test_bart_is_tuned_on_summaries(kiln, published):
    base = published("facebook/bart-base")
    write_lines(kiln.folder / "long.txt", LINES["en"])
    write_lines(kiln.folder / "short.txt", [" ".join(line.split()[:3]) for line in LINES["en"]])
    summary = kiln.here(
        "train",
        "seq2seq",
        "--source",
        "long.txt",
        "--target",
        "short.txt",
        "--lora.rank",
        "2",
        "--base",
        base,
        *SHORT,
        "--budget",
        "3steps",
    ).json
    row = next(lmkiln.batches(kiln.folder / "run"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    assert row["input_ids"][: sum(row["attention_mask"])] == tokenizer(LINES["en"][0])["input_ids"]
    assert (
        row["decoder_input_ids"][:2] == [2, 0]
        and read_json(kiln.folder / "run/model/config.json")["model_type"] == "bart"
    )
    assert summary["initial_valid_rouge_l"] > 40
    # The summary is of the best model, which may be the base itself.
    assert metrics(kiln.folder / "run")[-1]["valid_loss"] < summary["initial_valid_loss"]
