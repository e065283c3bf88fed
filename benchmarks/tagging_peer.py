"""The peer for `train tag`: the transformers Trainer, set up as its token classification guide has it.

Its batches are grouped by length, which the guide leaves off. Its clock covers only its steps.
"""

import argparse
import json
from pathlib import Path

import transformers
from common import read_file
from trainer_peer import timed_training


def read_conll(path):
    """Returns each sentence's words and tags, from a file with a word first and a tag last on each line."""
    sentences = [([], [])]
    for line in read_file(path).split("\n"):
        cells = line.split()
        if len(cells) > 1:
            sentences[-1][0].append(cells[0])
            sentences[-1][1].append(cells[-1])
        elif sentences[-1][0]:
            sentences.append(([], []))
    return [each for each in sentences if each[0]]


def first_tokens(encoded):
    """Returns the position of each word's first token, by the word's number."""
    return {word: at for at, word in reversed(list(enumerate(encoded.word_ids()))) if word is not None}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--base", required=True)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    sentences = read_conll(arguments.train)
    names = sorted({tag for _, tags in sentences for tag in tags})
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.base)
    rows = []
    for words, tags in sentences:
        encoded = tokenizer(words, is_split_into_words=True, truncation=True)
        labels = [-100] * len(encoded["input_ids"])
        for word, position in first_tokens(encoded).items():
            labels[position] = names.index(tags[word])
        rows.append({"input_ids": encoded["input_ids"], "labels": labels})
    transformers.set_seed(arguments.seed)
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        arguments.base, id2label=dict(enumerate(names)), label2id={name: n for n, name in enumerate(names)}
    )
    steps, _ = timed_training(
        model,
        rows,
        transformers.DataCollatorForTokenClassification(tokenizer),
        arguments.rate,
        arguments.seconds,
        output_dir=str(arguments.out),
        per_device_train_batch_size=arguments.rows,
        train_sampling_strategy="group_by_length",
        bf16=arguments.bf16,
        seed=arguments.seed,
    )
    model.save_pretrained(arguments.out)
    tokenizer.save_pretrained(arguments.out)
    print(json.dumps({"steps": steps}))


if __name__ == "__main__":
    main()
