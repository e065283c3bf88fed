"""What gpu.py trains: made-up text, tokenizers and base models with random weights, and the options of each task."""

import json
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>", "bos_token": "<s>"}
# Qwen3-0.6B's shape. Its default head size is 128.
QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
QWEN3 |= {"num_key_value_heads": 8, "tie_word_embeddings": True}
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
# With the stock initialisation, the first token's state hardly depends on the text, unlike a trained model's. A head
# that is solved on it magnifies every rounding, so that no two precisions take the same path, even on one CPU.
TINY_BERT = TINY | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.2}


@dataclass(frozen=True)
class Size:
    vocabulary: int
    records: int
    words: int  # In the median text. A tenth of them are over twice as long.
    batch_tokens: int
    steps: int
    options: str = ""
    peer_parts: int = 1  # The Trainer sums a step's gradients over this many passes, for lack of memory.


# The decoder has GPT-2's 124M parameters, and the batch of llm.c's recipe for it.
GPT2 = "--model.layers 12 --model.width 768 --model.set intermediate_size=2048 tie_word_embeddings=true"
FULL = {
    "causal": Size(50_257, 4_000, 1000, 524_288, 8, f"{GPT2} --data.length 1024", peer_parts=16),
    "masked": Size(32_768, 20_000, 100, 65_536, 30, "--model.layers 12 --model.width 768 --data.length 128"),
    "seq2seq": Size(32_768, 100_000, 20, 32_768, 300, "--model.layers 6 --model.width 512 --model.heads 8"),
    "classify": Size(30_522, 20_000, 25, 2048, 400),
    "chat": Size(151_936, 4_000, 80, 16_384, 60, "--lora.rank 16", peer_parts=2),
}
NEW_AND_TINY = "--model.layers 2 --model.width 64 --data.length 64"
SMALL = {
    "causal": Size(500, 2000, 40, 1024, 120, NEW_AND_TINY),
    "masked": Size(500, 2000, 40, 1024, 120, NEW_AND_TINY),
    "seq2seq": Size(500, 2000, 8, 1024, 120, NEW_AND_TINY),
    # At the automatic rate it soon fits nearly all, and which few examples it then gets wrong is down to rounding.
    "classify": Size(500, 2000, 12, 512, 120, "--optimizer.lr 2e-4"),
    "chat": Size(500, 2000, 12, 1024, 120, "--lora.rank 4"),
}


def make_job(task, size, folder):
    """Writes what the task needs, and returns its arguments for `lmkiln train`, all but the budget."""
    folder.mkdir(parents=True)
    write_tokenizer(size.vocabulary, folder / "base", task == "classify")
    arguments = [task, *write_data(task, size, folder), "--batch-tokens", size.batch_tokens, *size.options.split()]
    if task in ("classify", "chat"):
        write_base(task, size, folder / "base")
        return [*arguments, "--base", folder / "base"]
    return [*arguments, "--tokenizer", folder / "base"]


def made_up_texts(size, seed=0):
    """Lists of words, whose frequencies follow Zipf's law. Every other word follows from the one before."""
    random, words = np.random.default_rng(seed), size.vocabulary - len(SPECIAL)
    lengths = np.clip(size.words * random.lognormal(0, 0.55, size.records), 2, 6 * size.words).astype(int)
    numbers = (words ** random.random(lengths.sum() // 2 * 2 + 2)).astype(int) - 1
    numbers[1::2] = (7 * numbers[::2] + 1) % words
    spelt = np.array([f"w{number}" for number in range(words)], object)[numbers[: lengths.sum()]]
    return [text.tolist() for text in np.split(spelt, lengths.cumsum()[:-1])]


def write_data(task, size, folder):
    def write(name, lines):
        (folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
        return folder / name

    texts = made_up_texts(size)
    if task == "seq2seq":  # A translation is the words backwards, without up to a fifth of them.
        kept = np.random.default_rng(1).uniform(0.8, 1, len(texts))
        targets = (" ".join(text[: round(share * len(text))][::-1]) for text, share in zip(texts, kept, strict=True))
        return ["--source", write("text.en", map(" ".join, texts)), "--target", write("text.de", targets)]
    if task == "classify":
        records = [{"text": " ".join(text), "label": "yes" if "w3" in text else "no"} for text in texts]
    elif task == "chat":
        turns = zip(texts, made_up_texts(size, seed=1), strict=True)
        records = [{"prompt": " ".join(question), "completion": " ".join(answer)} for question, answer in turns]
    else:
        records = [{"text": " ".join(text)} for text in texts]
    return [write("data.jsonl", map(json.dumps, records))]


def write_tokenizer(vocabulary, folder, frames_texts):
    tokens = [*SPECIAL.values(), *(f"w{number}" for number in range(vocabulary - len(SPECIAL)))]
    tokenizer = Tokenizer(models.WordLevel({token: number for number, token in enumerate(tokens)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if frames_texts:
        tokenizer.post_processor = processors.BertProcessing(("</s>", 1), ("<s>", 4))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL).save_pretrained(folder)


def write_base(task, size, folder):
    torch.manual_seed(0)
    is_small = size.vocabulary < 1000
    if task == "classify":  # BERT-base's shape is the default.
        settings = TINY_BERT if is_small else {}
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=size.vocabulary, **settings))
    else:
        settings = TINY | {"num_key_value_heads": 1, "head_dim": 32} if is_small else QWEN3
        model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=size.vocabulary, **settings))
    model.to(torch.bfloat16).save_pretrained(folder)
