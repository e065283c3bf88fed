"""Translation from nothing: one model for two languages, what denoising adds, and the speed of an export."""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import sacrebleu
from common import LMKILN, hardware, measure, read_lines


class Bench:
    def __init__(self, data, work, budget):
        self.data, self.work, self.budget = data, work, budget

    def file(self, name):
        return next(self.data.glob(f"{name}*"))

    def train(self, name, task, *options):
        command = [*LMKILN, "train", task, *options, "--out", self.work / name, "--json"]
        measured = measure(command, self.work / "output")
        summary, plan = json.loads(measured.stdout), json.loads((self.work / name / "plan.json").read_bytes())["model"]
        return (
            f"{summary['train_seconds']:.0f} s, {plan['layers']} + {plan['decoder_layers']} x {plan['width']}, "
            f"{summary['tokens'] / 1e6:.1f}M tokens, {measured.peak_bytes / 1e9:.2f} GB"
        )

    def translate(self, name, source, *options):
        command = [*LMKILN, "generate", self.work / name, "--input", source, *options]
        return measure(command, self.work / "output").stdout.splitlines()

    def direction(self, language):
        training = ["--source", self.file("train.en"), "--target", self.file(f"train.{language}")]
        return [*training, "--valid-source", self.file("val.en"), "--valid-target", self.file(f"val.{language}")]

    def bleu(self, outputs, language="de"):
        return sacrebleu.corpus_bleu(outputs, [read_lines(self.file(f"test_2016_flickr.{language}"))]).score

    def exported(self):
        """Each is timed in this process, from loading the model to the last line."""
        import lmkiln

        print(self.train("run", "seq2seq", *self.direction("de"), "--budget", self.budget), flush=True)
        models, tests = {"transformers": self.work / "run"}, read_lines(self.file("test_2016_flickr.en"))
        for kind in ("f32", "int8"):
            models[f"CTranslate2 {kind}"] = lmkiln.export(
                self.work / "run", to="ctranslate2", quantize=kind, out=self.work / kind
            )["out"]
        for name, model in [*models.items()] * 2:
            started, outputs = time.perf_counter(), lmkiln.generate(model, tests)
            print(f"{time.perf_counter() - started:.2f} s, BLEU {self.bleu(outputs):.1f}  {name}", flush=True)

    def two_languages(self):
        """Each word votes for the language whose training text has it most often."""
        print(self.train("run", "seq2seq", *self.direction("de"), *self.direction("fr"), "--budget", self.budget))
        words = {code: Counter(" ".join(read_lines(self.file(f"train.{code}"))).split()) for code in ("en", "de", "fr")}

        def language_of(line):
            votes = Counter(max(words, key=lambda code: words[code][word]) for word in line.split())
            return votes.most_common(1)[0][0] if votes else None

        for code in ("de", "fr"):
            outputs = self.translate("run", self.file("test_2016_flickr.en"), "--target-language", code)
            share = sum(language_of(line) == code for line in outputs) / len(outputs)
            print(f"{code}: BLEU {self.bleu(outputs, code):.1f}, {share:.1%} in that language")

    def denoising(self):
        """The text to denoise is the whole training set's two sides, unaligned. The pairs are its first 2,000."""
        sides = [self.file("train.en"), self.file("train.vi")]
        print("denoising:", self.train("denoised", "denoise", *sides, "--budget", self.budget), flush=True)
        pairs = ["--source", sides[0], "--target", sides[1], "--data.limit", 2000, "--budget", "15epochs"]
        pairs += ["--valid-source", self.file("dev.en"), "--valid-target", self.file("dev.vi")]
        for name, start in (("from denoising", ["--base", self.work / "denoised"]), ("from nothing", [])):
            facts = self.train(name, "seq2seq", *pairs, *start)
            score = sacrebleu.corpus_chrf(
                self.translate(name, self.file("test.en")), [read_lines(self.file("test.vi"))]
            )
            print(f"chrF {score.score:.1f}  {name}: {facts}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Multi30k's folder, or for denoising ALT's")
    parser.add_argument("parts", nargs="+", choices=["exported", "two_languages", "denoising"])
    parser.add_argument("--budget", default="240s", help="in seconds, such as 1200s")
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            getattr(Bench(arguments.data, Path(scratch), arguments.budget), part)()
            sys.stdout.flush()


if __name__ == "__main__":
    main()
