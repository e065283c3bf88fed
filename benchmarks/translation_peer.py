"""The peer for translation: an mBART trained by the transformers Trainer with AdamW for a given number of seconds.

Its clock starts at its first step and stops at its last.
"""

import argparse
import json
from pathlib import Path

import transformers
from common import read_lines
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from trainer_peer import timed_training


def new_tokenizer(lines, size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([tokenizer.pre_tokenizer, pre_tokenizers.Punctuation()])
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=["<s>", "<pad>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(lines, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    names = {"pad_token": "<pad>", "eos_token": "</s>", "model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "target", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--decoder-layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--vocabulary", type=int, default=4096)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--pairs", type=int, default=32)
    parser.add_argument("--rate", type=float, default=1.5e-3)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    arguments = parser.parse_args()

    sources, targets = read_lines(arguments.source), read_lines(arguments.target)
    tokenizer = new_tokenizer(sources + targets, arguments.vocabulary)
    encoded = tokenizer(sources, text_target=targets)
    rows = [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]
    shape = {"attention_heads": arguments.width // 32, "ffn_dim": 2 * arguments.width}
    sides = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in shape.items()}
    sides |= {"encoder_layers": arguments.layers, "decoder_layers": arguments.decoder_layers}
    transformers.set_seed(arguments.seed)
    config = transformers.MBartConfig(
        vocab_size=len(tokenizer), d_model=arguments.width, dropout=arguments.dropout, decoder_start_token_id=2, **sides
    )
    model = transformers.MBartForConditionalGeneration(config)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    settings = {"output_dir": str(arguments.out), "per_device_train_batch_size": arguments.pairs}
    settings |= {"train_sampling_strategy": "group_by_length", "label_smoothing_factor": 0.1, "seed": arguments.seed}
    settings["bf16"] = arguments.precision == "bf16"
    steps, curve = timed_training(model, rows, collator, arguments.rate, arguments.seconds, **settings)

    model.save_pretrained(arguments.out)
    tokenizer.save_pretrained(arguments.out)
    tokens = steps * arguments.pairs * sum(len(row["input_ids"] + row["labels"]) for row in rows) // len(rows)
    print(json.dumps({"seconds": arguments.seconds, "tokens": tokens, "curve": curve}))


if __name__ == "__main__":
    main()
