"""Bits per byte of a model folder on held-out passages, by stock transformers alone."""

import math

import torch
from common import read_folder
from transformers import AutoModelForCausalLM, AutoTokenizer


def passages(folder, count=600, characters=600):
    """Evenly spaced passages, each starting at a word."""
    text = "".join(read_folder(folder))
    starts = (index * (len(text) - 2 * characters) // count for index in range(count))
    starts = (max(start, text.find(" ", start, start + characters)) for start in starts)
    return [text[start : start + characters] for start in starts]


@torch.no_grad()
def bits_per_byte(model_folder, texts):
    """Each passage's first token is given, so its bytes are not counted."""
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32).eval()
    nats = size = 0
    for text in texts:
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids = torch.tensor(encoded["input_ids"])
        logits = model(ids[None, :-1]).logits[0]
        nats += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum").item()
        size += len(text[encoded["offset_mapping"][0][1] :].encode())
    return nats / size / math.log(2)
