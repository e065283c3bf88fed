"""The peer: a Llama, or a ModernBERT, trained by the transformers Trainer with AdamW for a given number of seconds.

Its clock starts at its first step and stops at its last, so tokenizing, start-up and saving are free.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from common import read_folder
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|endoftext|>"
WARMUP = 0.05


def prepare(folder, vocabulary, work):
    tokenizer_file, token_file = work / f"peer-{vocabulary}.json", work / f"peer-{vocabulary}.npy"
    if not token_file.exists():
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocabulary,
            special_tokens=[END],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(read_folder(folder), trainer)
        tokenizer.save(str(tokenizer_file))
        encoded = tokenizer.encode_batch_fast([text + END for text in read_folder(folder)])
        documents = [np.array(each.ids, np.int32) for each in encoded]
        np.save(token_file, np.concatenate(documents))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizer_file), eos_token=END)
    return tokenizer, np.load(token_file)


def prepare_with(tokenizer_folder, folder, work):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    token_file = work / f"peer-given-{len(tokenizer)}.npy"
    if not token_file.exists():
        documents = (tokenizer(text)["input_ids"] + [tokenizer.eos_token_id] for text in read_folder(folder))
        np.save(token_file, np.concatenate([np.array(ids, np.int32) for ids in documents]))
    return tokenizer, np.load(token_file)


class Masking:
    """Every chosen token becomes the mask, as the judge's do."""

    def __init__(self, mask_id, rate):
        self.mask_id, self.rate = mask_id, rate

    def __call__(self, rows):
        ids = torch.stack([row["input_ids"] for row in rows])
        chosen = torch.rand(ids.shape) < self.rate
        return {"input_ids": ids.masked_fill(chosen, self.mask_id), "labels": ids.masked_fill(~chosen, -100)}


def new_model(arguments, tokenizer):
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": arguments.width,
        "num_hidden_layers": arguments.layers,
        "num_attention_heads": arguments.heads or max(2, arguments.width // 64),
        "max_position_embeddings": arguments.length,
        "bos_token_id": tokenizer.eos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if not arguments.masked:
        config = transformers.LlamaConfig(**shape, intermediate_size=arguments.width * 5 // 2, tie_word_embeddings=True)
        return transformers.LlamaForCausalLM(config)
    config = transformers.ModernBertConfig(
        **shape,
        intermediate_size=arguments.width * 3 // 2,
        pad_token_id=tokenizer.pad_token_id,
        cls_token_id=None,
        sep_token_id=None,
        layer_types=["sliding_attention" if arguments.window else "full_attention"] * arguments.layers,
        local_attention=arguments.window or arguments.length,
        global_rope_theta=1000.0,
        local_rope_theta=1000.0,
        sparse_prediction=True,
    )
    return transformers.ModernBertForMaskedLM(config)


class Rows(torch.utils.data.Dataset):
    def __init__(self, tokens, length):
        self.rows = tokens[: len(tokens) // length * length].reshape(-1, length)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        ids = torch.from_numpy(self.rows[index]).long()
        return {"input_ids": ids, "labels": ids}


class TimedSchedule(transformers.TrainerCallback):
    """Linear warm-up and decay by the clock, so that the peer also finishes its decay on time."""

    def __init__(self, seconds):
        self.seconds, self.started, self.curve = seconds, None, []

    def progress(self):
        return (time.monotonic() - self.started) / self.seconds if self.started else 0.0

    def factor(self, _step):
        return max(0.0, min(self.progress() / WARMUP, (1 - self.progress()) / (1 - WARMUP)))

    def on_step_begin(self, args, state, control, **_):
        self.started = self.started or time.monotonic()

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = self.progress() >= 1

    def on_log(self, args, state, control, logs=None, **_):
        if "loss" in logs:
            self.curve.append((self.progress() * self.seconds, logs["loss"]))


def timed_training(model, rows, collator, rate, seconds, **settings):
    """Returns the number of steps, and the training loss against time."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    schedule = TimedSchedule(seconds)
    trainer = transformers.Trainer(
        model=model,
        args=transformers.TrainingArguments(
            max_steps=10**8,
            max_grad_norm=1.0,
            use_cpu=not (torch.cuda.is_available() or torch.backends.mps.is_available()),
            save_strategy="no",
            logging_steps=20,
            report_to="none",
            disable_tqdm=True,
            **settings,
        ),
        data_collator=collator,
        train_dataset=rows,
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, schedule.factor)),
        callbacks=[schedule],
    )
    trainer.train()
    return trainer.state.global_step, schedule.curve


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--heads", type=int)
    parser.add_argument("--masked", type=float, help="train an encoder, masking this share")
    parser.add_argument("--window", type=int, help="an encoder's layers attend only to so many tokens nearby")
    parser.add_argument("--tokenizer", help="a folder; without it, one is trained")
    parser.add_argument("--vocabulary", type=int, default=2048)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--rate", type=float, default=6e-3)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    arguments = parser.parse_args()

    if arguments.tokenizer:
        tokenizer, tokens = prepare_with(arguments.tokenizer, arguments.train, arguments.work)
    else:
        tokenizer, tokens = prepare(arguments.train, arguments.vocabulary, arguments.work)
    transformers.set_seed(arguments.seed)
    model = new_model(arguments, tokenizer)
    collator = Masking(tokenizer.mask_token_id, arguments.masked) if arguments.masked else None
    settings = {"output_dir": str(arguments.out), "per_device_train_batch_size": arguments.rows}
    settings |= {"bf16": arguments.precision == "bf16", "seed": arguments.seed}
    rows = Rows(tokens, arguments.length)
    steps, curve = timed_training(model, rows, collator, arguments.rate, arguments.seconds, **settings)
    model.save_pretrained(arguments.out)
    tokenizer.save_pretrained(arguments.out)
    tokens = steps * arguments.rows * arguments.length
    print(json.dumps({"seconds": arguments.seconds, "tokens": tokens, "curve": curve}))


if __name__ == "__main__":
    main()
