"""The peers and the judge of tuning_race.py. None of it uses lmkiln.

A peer's clock starts at its first step and stops at its last, so loading, tokenizing and saving are free.
"""

import datasets
import peft
import sacrebleu
import torch
import transformers
from trainer_peer import TimedSchedule

LENGTH = 512
RANK = 16


def encoded(tokenizer, prompt, reply):
    """The loss is on the reply and the token that ends it, in the model's own template."""
    turns = [{"role": "user", "content": prompt}]
    start = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template([*turns, {"role": "assistant", "content": reply}])["input_ids"]
    ids = ids[: len(ids) - ids[::-1].index(tokenizer.eos_token_id)]
    return {"input_ids": ids[:LENGTH], "labels": ([-100] * len(start) + ids[len(start) :])[:LENGTH]}


def examples_of(tokenizer, pairs):
    examples = (encoded(tokenizer, *pair) for pair in pairs)
    return [example for example in examples if example["labels"][-1] != -100]


@torch.no_grad()
def judge(model, tokenizer, pairs):
    """The mean loss of a reply's token, in fp32."""
    model = model.float().eval()
    total = 0.0
    targets = 0
    for example in examples_of(tokenizer, pairs):
        ids = torch.tensor([example["input_ids"]], device=model.device)
        count = sum(label != -100 for label in example["labels"])
        logits = model(ids[:, :-1], logits_to_keep=count, use_cache=False).logits[0]
        total += torch.nn.functional.cross_entropy(logits, ids[0, -count:], reduction="sum").item()
        targets += count
    return total / targets


def judge_replies(model, tokenizer, pairs):
    """The share of greedy replies that stop by themselves, and their chrF."""
    tokenizer.padding_side = "left"
    chats = [[{"role": "user", "content": prompt}] for prompt, _ in pairs]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids = model.generate(**inputs.to(model.device), max_new_tokens=100, do_sample=False, use_cache=True)
    ids = ids[:, inputs["input_ids"].shape[1] :]
    replies = tokenizer.batch_decode(ids, skip_special_tokens=True)
    chrf = sacrebleu.corpus_chrf(replies, [[reply for _, reply in pairs]]).score
    return {"stopped": (ids == tokenizer.eos_token_id).any(1).float().mean().item(), "chrf": chrf}


def train(entry, tokenizer, pairs, work):
    """Returns the tuned model and its figures. The Trainer batches rows of like length, and TRL joins them unpadded."""
    transformers.set_seed(entry["seed"])
    has_adapters = entry["mode"] == "lora"
    dtype = torch.bfloat16 if entry["bf16"] and has_adapters else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(entry["base"], dtype=dtype, use_cache=False)
    if has_adapters:
        model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=entry["rate"], betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    schedule = TimedSchedule(entry["seconds"])
    settings = {
        "output_dir": str(work),
        "per_device_train_batch_size": entry["rows"],
        "max_steps": 10**8,
        "bf16": entry["bf16"],
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "seed": entry["seed"],
    }
    parts = {
        "train_dataset": datasets.Dataset.from_list(examples_of(tokenizer, pairs)),
        "optimizers": (optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, schedule.factor)),
        "callbacks": [schedule],
    }
    if entry["runner"] == "trl":
        import trl

        arguments = trl.SFTConfig(**settings, padding_free=True, max_length=None, pad_to_multiple_of=None)
        trainer = trl.SFTTrainer(model, arguments, processing_class=tokenizer, **parts)
    else:
        arguments = transformers.TrainingArguments(**settings, train_sampling_strategy="group_by_length")
        trainer = transformers.Trainer(model, arguments, transformers.DataCollatorForSeq2Seq(tokenizer), **parts)

    tokens = []
    take_step = trainer.training_step

    def counted_step(model, inputs, *rest):
        tokens.append(int(inputs["attention_mask"].sum()) if "attention_mask" in inputs else inputs["labels"].numel())
        return take_step(model, inputs, *rest)

    trainer.training_step = counted_step
    trainer.train()
    took = schedule.progress() * entry["seconds"]
    model = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).float()
    figures = {"steps": len(tokens), "tokens": sum(tokens), "took": took, "speed": sum(tokens) / took}
    return (model.merge_and_unload() if has_adapters else model), figures
