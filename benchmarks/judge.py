"""Scores a model folder on held-out text, by stock transformers alone."""

import math

import sacrebleu
import torch
from common import read_folder
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoTokenizer


def passages(folder, count=600, characters=600):
    """Evenly spaced passages, each starting at a word."""
    text = "".join(read_folder(folder))
    starts = (index * (len(text) - 2 * characters) // count for index in range(count))
    starts = (max(start, text.find(" ", start, start + characters)) for start in starts)
    return [text[start : start + characters] for start in starts]


@torch.no_grad()
def bits_per_byte(model_folder, folder):
    """Each passage's first token is given, so its bytes are not counted."""
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32).eval()
    nats = size = 0
    for text in passages(folder):
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids = torch.tensor(encoded["input_ids"])
        logits = model(ids[None, :-1]).logits[0]
        nats += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum").item()
        size += len(text[encoded["offset_mapping"][0][1] :].encode())
    return nats / size / math.log(2)


@torch.no_grad()
def bits_per_byte_in_full_context(model_folder, folder):
    """The same long passages for every model, cut into rows that fill its own context and overlap by one token."""
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32).eval()
    context = model.config.max_position_embeddings
    nats = size = 0
    for text in passages(folder, count=30, characters=12_000):
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids = torch.tensor(encoded["input_ids"])
        for inputs, targets in zip(ids[:-1].split(context), ids[1:].split(context), strict=True):
            nats += torch.nn.functional.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum").item()
        size += len(text[encoded["offset_mapping"][0][1] :].encode())
    return nats / size / math.log(2)


@torch.no_grad()
def masked_loss(model_folder, folder, count=1000, length=128):
    """On evenly spaced rows, with the same 15% of positions masked for every model."""
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    model = AutoModelForMaskedLM.from_pretrained(model_folder, dtype=torch.float32).eval()
    ids = torch.tensor([each for ids in tokenizer(list(read_folder(folder)))["input_ids"] for each in ids])
    rows = torch.stack([ids[index * (len(ids) - length) // count :][:length] for index in range(count)])
    chosen = torch.rand(rows.shape, generator=torch.Generator().manual_seed(0)) < 0.15
    nats = 0
    for part, masks in zip(rows.split(50), chosen.split(50), strict=True):
        logits = model(part.masked_fill(masks, tokenizer.mask_token_id)).logits
        nats += torch.nn.functional.cross_entropy(logits[masks], part[masks], reduction="sum").item()
    return nats / chosen.sum().item()


@torch.no_grad()
def bleu(model_folder, sources, references):
    """Cased sacreBLEU, with beams of four."""
    tokenizer, outputs = AutoTokenizer.from_pretrained(model_folder), []
    model = AutoModelForSeq2SeqLM.from_pretrained(model_folder, dtype=torch.float32).eval()
    for start in range(0, len(sources), 100):
        inputs = tokenizer(sources[start : start + 100], padding=True, return_tensors="pt")
        ids = model.generate(
            inputs["input_ids"], attention_mask=inputs["attention_mask"], num_beams=4, max_new_tokens=60
        )
        outputs += map(str.strip, tokenizer.batch_decode(ids, skip_special_tokens=True))
    return sacrebleu.corpus_bleu(outputs, [references]).score
