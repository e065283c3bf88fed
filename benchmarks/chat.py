"""Tunes a decoder to answer English sentences in German, and tries it on 100 that it has not seen."""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path

import sacrebleu
import transformers
from common import hardware, read_lines

import lmkiln


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Multi30k's folder")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--budget", default="5min")
    arguments = parser.parse_args()
    print(hardware(), flush=True)

    def lines(name):
        return read_lines(next(arguments.data.glob(f"{name}*")))

    with tempfile.TemporaryDirectory() as scratch:
        data, run = Path(scratch) / "chats.jsonl", Path(scratch) / "run"
        turns = ([("user", en), ("assistant", de)] for en, de in zip(lines("train.en"), lines("train.de"), strict=True))
        rows = ({"messages": [{"role": role, "content": text} for role, text in each]} for each in turns)
        data.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
        summary = lmkiln.train("chat", data, base=arguments.base, budget=arguments.budget, out=run)
        # Stock transformers shows whether each reply ended by itself.
        tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model", padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    tokenizer.pad_token, prompts = tokenizer.eos_token, lines("test_2016_flickr.en")[:100]
    replies, stopped = [], []
    for start in range(0, 100, 25):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts[start : start + 25]]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=100, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        stopped += [bool(set(row) & set(model.generation_config.eos_token_id)) for row in ids.tolist()]
        replies += tokenizer.batch_decode(ids, skip_special_tokens=True)

    # Each word votes for the language whose training text has it more often.
    english, german = (Counter(" ".join(lines(f"train.{code}")).split()) for code in ("en", "de"))
    in_german = [
        sum((german[x] > english[x]) - (german[x] < english[x]) for x in reply.split()) > 0 for reply in replies
    ]
    both = sum(a and b for a, b in zip(stopped, in_german, strict=True))
    chrf = sacrebleu.corpus_chrf(replies, [lines("test_2016_flickr.de")[:100]]).score
    print(f"{summary['train_seconds']:.0f} s, {summary['steps']} steps, {summary['tokens']:,} tokens")
    print(f"Of 100: {sum(in_german)} in German, {sum(stopped)} stopped, {both} both; chrF {chrf:.1f}")
    for prompt, reply in list(zip(prompts, replies, strict=True))[::20]:
        print(f"  {prompt}\n  > {reply}")


if __name__ == "__main__":
    main()
