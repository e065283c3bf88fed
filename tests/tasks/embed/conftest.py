import json
import random

import pytest
from support import write_lines

WORDS = [first + second for first in ("ba", "ko", "mi", "tu", "ze") for second in ("lan", "ris", "dok", "fem", "pux")]


def search_pairs(count, seed):
    """Each question names three of the words of its passage."""
    choices = random.Random(seed)
    for _ in range(count):
        words = choices.sample(WORDS, choices.randint(4, 9))
        yield {"question": f"where is {' '.join(choices.sample(words, 3))}?", "passage": f"Here are {' '.join(words)}."}


@pytest.fixture(scope="session")
def write_rows():
    return lambda path, rows: write_lines(path, list(map(json.dumps, rows)))


@pytest.fixture(scope="session")
def pairs():
    return lambda count, seed=0: list(search_pairs(count, seed))


@pytest.fixture(scope="session")
def plain_bert(made_once):
    """Returns the folder of a tiny random BERT, with no files of sentence-transformers."""

    def make(kiln):
        import torch
        import transformers

        tokens = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            "where",
            "is",
            "here",
            "are",
            "find",
            "in",
            *":.?",
            *WORDS,
        ]
        tokenizer = transformers.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
        tokenizer.save_pretrained(kiln.folder)
        torch.manual_seed(0)
        shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        shape |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = transformers.BertConfig(vocab_size=len(tokens), max_position_embeddings=40, **shape)
        transformers.BertForMaskedLM(config).save_pretrained(kiln.folder)

    return made_once("plain-bert", make)


@pytest.fixture(scope="session")
def searcher(made_once, plain_bert, pairs, write_rows):
    """Returns a run from a base with prompts that its pooling leaves out."""

    def make(kiln):
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer import modules

        steps = [modules.Transformer(str(plain_bert), max_seq_length=24), modules.Pooling(32, include_prompt=False)]
        prompts = {"query": "find: ", "document": "in here: "}
        base = SentenceTransformer(modules=[*steps, modules.Normalize()], prompts=prompts)
        base.save(str(kiln.folder / "base"), create_model_card=False)
        write_rows(kiln.folder / "train.jsonl", pairs(400))
        options = ["--budget", "40steps", "--batch-tokens", "512", "--optimizer.lr", "3e-3", "--device", "cpu"]
        kiln.here(
            "train", "embed", "train.jsonl", "--base", "base", *options, "--checkpoint-every", "10steps", "--out", "run"
        )

    return made_once("searcher", make) / "run"
