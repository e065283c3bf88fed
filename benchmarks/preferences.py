"""Races `lmkiln train prefer` against TRL's DPO trainer, both with LoRA, by the DPO loss on held-out pairs.

Neither side sees those pairs. The judge uses stock transformers alone, and the same beta for both.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from common import LMKILN, hardware, measure, metrics_of, read_file


def as_messages(row):
    """Turns a row with an instruction and an input into TRL's conversational layout."""
    question = "\n\n".join(filter(str.strip, [row["instruction"], row["input"]]))
    replies = {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
    return {"prompt": [{"role": "user", "content": question}], **replies}


@torch.no_grad()
def log_probabilities(place, tokenizer, pairs):
    """Returns the log probability of each pair's chosen and rejected reply, as [pairs, 2]."""
    model = transformers.AutoModelForCausalLM.from_pretrained(place, dtype=torch.float32)
    found = []
    for pair in pairs:
        start = len(tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True)["input_ids"])
        for side in ("chosen", "rejected"):
            ids = torch.tensor(tokenizer.apply_chat_template(pair["prompt"] + pair[side])["input_ids"])
            logits = model(ids[None, :-1], logits_to_keep=len(ids) - start, use_cache=False).logits[0]
            found.append(-torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum"))
    return torch.stack(found).view(-1, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSON array with instruction, input, chosen and rejected")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sides", nargs="+", choices=["peer", "lmkiln"], default=["peer", "lmkiln"])
    parser.add_argument("--peer-seconds", type=float, default=240)
    parser.add_argument("--peer-rates", type=float, nargs="+", default=[5e-4], help="one run for each")
    parser.add_argument("--peer-pairs", type=int, default=4, help="in each of its steps")
    parser.add_argument("--bf16", action="store_true", help="for the peer, on a CPU that has instructions for it")
    parser.add_argument("--seconds", type=float, default=80, help="lmkiln's budget")
    parser.add_argument("--held-out", type=int, default=100, help="how many pairs the judge takes")
    parser.add_argument("--beta", type=float, default=0.1)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--options", nargs=argparse.REMAINDER, default=[], help="further options for lmkiln")
    arguments = parser.parse_args()
    print(hardware(), flush=True)

    rows = [row for row in json.loads(read_file(arguments.data)) if row["chosen"] != row["rejected"]]
    pairs = list(map(as_messages, rows))
    random.Random(0).shuffle(pairs)
    held_out = pairs[: arguments.held_out]
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.base)
    reference = log_probabilities(arguments.base, tokenizer, held_out)

    def judge(name, place, steps, trained_pairs):
        rewards = arguments.beta * (log_probabilities(place, tokenizer, held_out) - reference)
        margins = rewards[:, 0] - rewards[:, 1]
        losses = -torch.nn.functional.logsigmoid(margins)
        print(
            f"{name}: loss {losses.mean():.3f} (standard error {losses.std() / len(losses) ** 0.5:.3f}), "
            f"chosen preferred {(margins > 0).float().mean():.0%}, chosen reward {rewards[:, 0].mean():.2f}; "
            f"{steps} steps, {trained_pairs} pairs",
            flush=True,
        )

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        train = work / "train.jsonl"
        train.write_text("".join(json.dumps(pair) + "\n" for pair in pairs[arguments.held_out :]), encoding="utf-8")
        common = ["--beta", arguments.beta, "--seed", arguments.seed]
        for rate in arguments.peer_rates if "peer" in arguments.sides else []:
            command = [sys.executable, Path(__file__).with_name("preferences_peer.py"), train, arguments.base]
            command += [work / "peer", *common, "--rank", arguments.rank, "--rate", rate]
            command += ["--seconds", arguments.peer_seconds, "--pairs", arguments.peer_pairs]
            command += ["--bf16"] if arguments.bf16 else []
            result = json.loads(measure(command, work / "output").stdout.splitlines()[-1])
            judge(f"TRL at {rate:g}, {arguments.peer_seconds:g} s", work / "peer", result["steps"], result["pairs"])
        if "lmkiln" in arguments.sides:
            run = work / "run"
            command = [*LMKILN, "train", "prefer", train, "--base", arguments.base, "--lora.rank", arguments.rank]
            command += [*common, "--budget", f"{arguments.seconds:g}s", *arguments.options, "--out", run, "--json"]
            summary = json.loads(measure(command, work / "output").stdout)
            trained_pairs = sum(row["blocks"] for row in metrics_of(run))
            judge(f"lmkiln, {summary['train_seconds']:.0f} s", run / "model", summary["steps"], trained_pairs)


if __name__ == "__main__":
    main()
