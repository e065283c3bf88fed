"""The peer for preferences: TRL's DPO trainer with LoRA, for a given number of seconds.

Its clock starts at its first step and stops at its last, so loading, tokenizing and saving are free. The reference
model's passes are made within each step, as is TRL's default, so only the pairs that it reaches cost any.
"""

import argparse
import json
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl
from common import read_lines
from trainer_peer import TimedSchedule


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="JSON Lines with prompt, chosen and rejected")
    parser.add_argument("base")
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--beta", type=float, default=0.1)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--rate", type=float, default=5e-4)
    parser.add_argument("--bf16", action="store_true")
    arguments = parser.parse_args()

    transformers.set_seed(arguments.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.base)
    dtype = torch.bfloat16 if arguments.bf16 else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(arguments.base, dtype=dtype)
    adapters = peft.LoraConfig(
        r=arguments.rank, lora_alpha=2 * arguments.rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    has_gpu = torch.cuda.is_available()
    settings = trl.DPOConfig(
        output_dir=str(arguments.out),
        beta=arguments.beta,
        learning_rate=arguments.rate,
        per_device_train_batch_size=arguments.pairs,
        max_steps=10**8,
        seed=arguments.seed,
        use_cpu=not has_gpu,
        bf16=has_gpu or arguments.bf16,
        gradient_checkpointing=False,  # It is on by default, and slower.
        save_strategy="no",
        logging_steps=5,
        report_to="none",
        disable_tqdm=True,
    )
    schedule = TimedSchedule(arguments.seconds)
    trainer = trl.DPOTrainer(
        base,
        args=settings,
        train_dataset=datasets.Dataset.from_list(list(map(json.loads, read_lines(arguments.train)))),
        processing_class=tokenizer,
        peft_config=adapters,
        callbacks=[schedule],
    )
    trainer.create_optimizer()
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, schedule.factor)
    trainer.train()

    trainer.model.float().merge_and_unload().save_pretrained(arguments.out)
    steps = trainer.state.global_step
    print(json.dumps({"steps": steps, "pairs": steps * arguments.pairs, "curve": schedule.curve}))


if __name__ == "__main__":
    main()
