"""The small runs that the soak kills: one for each task, with made-up data."""

import json
import random

STEPS = 60
COMMON = ["--budget", f"{STEPS}steps", "--checkpoint-every", "4steps", "--evaluate-every", "20steps"]
COMMON += ["--batch-tokens", "512", "--device", "cpu", "--no-compile"]
NEW_MODEL = ["--model.layers", "1", "--model.width", "64", "--model.dropout", "0.1", "--vocab-size", "1024"]


def write_data(folder):
    choices = random.Random(0)
    words = ["".join(choices.choices("etaoinshrdlu", k=choices.randint(2, 8))) for _ in range(3000)]
    lines = [" ".join(choices.choices(words, k=choices.randint(4, 16))) for _ in range(150_000)]
    few = lines[:600]
    files = {
        "text.txt": lines,  # Over one shard, so that a preparation can be killed between two.
        "few.en": few,
        "few.de": [line[::-1] for line in few],
        "few.simple": [line[: choices.randint(8, 40)] for line in few],
        "labels.csv": ["text,label", *(f"{line},{'odd' if len(line) % 2 else 'even'}" for line in few)],
        "chats.jsonl": [json.dumps({"prompt": line, "response": line[:20]}) for line in few],
        "tags.conll": ["".join(f"{word} {'B-X' if 'e' in word else 'O'}\n" for word in line.split()) for line in few],
        "pairs.jsonl": [json.dumps({"query": line[:20], "passage": line}) for line in few],
        "choices.jsonl": [json.dumps({"prompt": line, "chosen": line[:12], "rejected": line[-11:]}) for line in few],
    }
    for name, content in files.items():
        (folder / name).write_text("\n".join(content) + "\n", encoding="utf-8")


def jobs(data, decoder):
    """Returns each job's arguments of `train`, and the formats that it is exported to. Some start from `decoder`."""
    text = data / "few.en"
    simplify = ["simplify", "--source", text, "--target", data / "few.simple", "--language", "pt"]
    return {
        "causal": (["causal", data / "text.txt", *NEW_MODEL], ["gguf", "ctranslate2"]),
        "causal, streamed": (["causal", text, "--data.stream", *NEW_MODEL], []),
        "masked": (["masked", text, *NEW_MODEL], []),
        "denoise": (["denoise", text, *NEW_MODEL], []),
        "seq2seq": (["seq2seq", "--source", text, "--target", data / "few.de", *NEW_MODEL], ["ctranslate2"]),
        "simplify": ([*simplify, *NEW_MODEL], []),
        "classify": (["classify", data / "labels.csv", *NEW_MODEL], []),
        "chat, LoRA": (["chat", data / "chats.jsonl", "--base", decoder, "--lora.rank", "4"], ["gguf"]),
        "classify, solved head": (["classify", data / "labels.csv", "--base", decoder], []),
        "tag": (["tag", data / "tags.conll", *NEW_MODEL], []),
        "embed": (["embed", data / "pairs.jsonl", *NEW_MODEL], []),
        "prefer, LoRA": (["prefer", data / "choices.jsonl", "--base", decoder, "--lora.rank", "4"], []),
    }
