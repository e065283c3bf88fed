"""Races lmkiln against the transformers Trainer, one after the other. Stock transformers judges both saved models."""

import argparse
import json
import math
import shlex
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import judge
from common import LMKILN, hardware, measure, metrics_of, read_lines, spread
from transformers import AutoTokenizer


class Decoder:
    task, metric, peer_script = "causal", "bits per byte", "trainer_peer.py"
    # For each time that the Trainer gets: lmkiln's, and the Trainer's settings in docs/performance.md.
    heats = ((240, 16, "--rate 3e-3"), (1200, 200, "--layers 4 --rate 2.5e-3"))

    def __init__(self, data):
        self.train, self.valid = data / "train", data / "valid"

    def options(self):
        return [self.train, "--valid", self.valid]

    def peer_options(self, work, run):
        return [self.train, work]

    def score(self, model):
        return judge.bits_per_byte(model, self.valid)

    def other_scores(self, model):
        return {"in full context": judge.bits_per_byte_in_full_context(model, self.valid)}

    def held_out(self):
        return judge.passages(self.valid)


class Encoder(Decoder):
    task, metric = "masked", "masked loss"
    heats = (
        (240, 16, "--masked 0.3 --rows 16 --length 128 --layers 3 --width 96 --heads 3 --window 4 --rate 3e-3"),
        (1200, 150, "--masked 0.3 --rows 32 --length 128 --layers 4 --heads 4 --window 8 --rate 2.5e-3"),
    )

    def peer_options(self, work, run):
        return [self.train, work, "--tokenizer", run / "tokenizer"]  # Losses compare only under one tokenizer.

    def score(self, model):
        return judge.masked_loss(model, self.valid)

    def other_scores(self, model):
        return {}


class Translation:
    task, metric, peer_script = "seq2seq", "BLEU", "translation_peer.py"
    heats = ((240, 24, "--rate 1.5e-3"), (1200, 200, "--layers 3 --pairs 64 --rate 1.5e-3 --dropout 0.1"))

    def __init__(self, data):
        self.file = lambda name: next(data.glob(f"{name}*"))

    def options(self):
        training = ["--source", self.file("train.en"), "--target", self.file("train.de")]
        return [*training, "--valid-source", self.file("val.en"), "--valid-target", self.file("val.de")]

    def peer_options(self, work, run):
        return [self.file("train.en"), self.file("train.de")]

    def score(self, model):
        return judge.bleu(model, read_lines(self.file("test_2016_flickr.en")), self.held_out())

    def other_scores(self, model):
        return {}

    def held_out(self):
        return read_lines(self.file("test_2016_flickr.de"))


RACES = {race.task: race for race in (Decoder, Encoder, Translation)}


def in_bits_per_byte(curve, model, texts):
    """So that training losses under different tokenizers share a plot."""
    ids = AutoTokenizer.from_pretrained(model)(texts, add_special_tokens=False)["input_ids"]
    scale = sum(map(len, ids)) / len("".join(texts).encode()) / math.log(2)
    return [(round(seconds, 2), round(loss * scale, 4)) for seconds, loss in curve]


def entries(race, work, seed, budget, peer_seconds, peers):
    """Each one's name, model folder, measurement, and the seconds, tokens and curve that it reports."""
    run, options = work / f"lmkiln-{seed}", [race.task, *race.options(), "--budget", f"{budget}s", "--seed", seed]
    measure([*LMKILN, "prepare", *options], work / "output")
    measured = measure([*LMKILN, "train", *options, "--out", run, "--json"], work / "output")
    summary, curve = json.loads(measured.stdout), [(row["seconds"], row["loss"]) for row in metrics_of(run)]
    facts = {"seconds": summary["train_seconds"], "tokens": summary["tokens"], "curve": curve}
    yield "lmkiln", run / "model", measured, facts
    for settings in peers:
        peer = [
            sys.executable,
            Path(__file__).with_name(race.peer_script),
            *race.peer_options(work, run),
            work / "peer",
        ]
        measured = measure([*peer, "--seconds", peer_seconds, "--seed", seed, *shlex.split(settings)], work / "output")
        yield f"Trainer {settings}", work / "peer", measured, json.loads(measured.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=RACES)
    parser.add_argument("data", type=Path, help="Multi30k, or a folder with train/ and valid/ folders of text files")
    parser.add_argument("--long", action="store_true", help="the Trainer gets 20 minutes")
    parser.add_argument("--seconds", type=int, help="lmkiln's budget")
    parser.add_argument("--peer", nargs="*", help="settings for the Trainer, each quoted")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--results", type=Path, help="JSON Lines to add to, for plot_races.py")
    arguments = parser.parse_args()
    race, scores = RACES[arguments.task](arguments.data), defaultdict(list)
    peer_seconds, budget, settings = race.heats[arguments.long]
    peers = [settings] if arguments.peer is None else arguments.peer
    print(hardware(), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        for seed in arguments.seeds:
            heat = entries(race, Path(scratch), seed, arguments.seconds or budget, peer_seconds, peers)
            for name, model, measured, facts in heat:
                scores[name].append(score := race.score(model))
                others = race.other_scores(model)
                beside = "".join(f", {value:.3f} {where}" for where, value in others.items())
                print(
                    f"{score:.3f} {race.metric}{beside}  {name}, seed {seed}: {facts['seconds']:.0f} s, "
                    f"{facts['tokens'] / 1e6:.2f}M tokens, {measured.peak_bytes / 1e9:.2f} GB",
                    flush=True,
                )
                if arguments.results:
                    facts["curve"] = in_bits_per_byte(facts["curve"], model, race.held_out())
                    facts |= {"task": race.task, "long": arguments.long, "name": name, "seed": seed}
                    with arguments.results.open("a", encoding="utf-8") as file:
                        print(json.dumps(facts | {"metric": race.metric, "score": score} | others), file=file)
    for name, found in scores.items():
        print(f"{spread(found, '.3f')}  {name}")


if __name__ == "__main__":
    main()
