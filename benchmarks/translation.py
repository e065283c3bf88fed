"""Translation from nothing: two languages, denoising, back-translation, subword sampling, students and exports."""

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
    def __init__(self, data, work, budget, options):
        self.data, self.work, self.budget, self.options = data, work, budget, options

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

    def scored(self, name, label, facts, *options):
        """Choices are made on the validation set, and the test set is only reported."""
        valid = self.translate(name, self.file("val.en"), *options)
        on_valid = sacrebleu.corpus_bleu(valid, [read_lines(self.file("val.de"))]).score
        on_test = self.bleu(self.translate(name, self.file("test_2016_flickr.en"), *options))
        print(f"BLEU {on_test:.1f} (validation {on_valid:.1f})  {label}: {facts}", flush=True)

    def whole(self):
        facts = self.train("whole", "seq2seq", *self.direction("de"), "--budget", self.budget, *self.options)
        self.scored("whole", "all pairs", facts)
        references = [read_lines(self.file("val.de"))]

        def on_validation(penalty):
            outputs = self.translate("whole", self.file("val.en"), "--length-penalty", penalty)
            return sacrebleu.corpus_bleu(outputs, references).score

        penalty = max((0.6, 1, 1.5), key=on_validation)
        self.scored("whole", f"with a length penalty of {penalty}", facts, "--length-penalty", penalty)

    def frozen_parts(self):
        """Takes the model of `whole` to French, with 2,000 pairs and 30 s."""
        self.train("whole", "seq2seq", *self.direction("de"), "--budget", self.budget, *self.options)
        pairs = [*self.direction("fr"), "--data.limit", 2000, "--base", self.work / "whole", "--budget", "30s"]
        for name, frozen in {"nothing": [], "encoder": ["--freeze", "encoder"]}.items():
            facts = self.train(name, "seq2seq", *pairs, *frozen)
            outputs = self.translate(name, self.file("test_2016_flickr.en"), "--target-language", "fr")
            print(f"BLEU {self.bleu(outputs, 'fr'):.1f}  with {name} frozen: {facts}", flush=True)

    def few_pairs(self):
        """Returns the options for the first 2,000 pairs. The other German lines go to more.de."""
        english, german = (read_lines(self.file(f"train.{code}")) for code in ("en", "de"))
        for name, lines in {"few.en": english[:2000], "few.de": german[:2000], "more.de": german[2000:]}.items():
            (self.work / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
        return [
            "--source",
            self.work / "few.en",
            "--target",
            self.work / "few.de",
            "--budget",
            self.budget,
            *self.options,
        ]

    def few_alone(self):
        self.scored("few", "2,000 pairs", self.train("few", "seq2seq", *self.few_pairs()))

    def few_sampled(self):
        facts = self.train("sampled", "seq2seq", *self.few_pairs(), "--data.subword-sampling", 0.1)
        self.scored("sampled", "2,000 pairs, with subword sampling", facts)

    def few_back_translated(self):
        options = [*self.few_pairs(), "--monolingual", self.work / "more.de", "--out", self.work / "job", "--json"]
        measured = measure([*LMKILN, "backtranslate", *options], self.work / "output")
        facts = f"{json.loads(measured.stdout)['synthetic_pairs']:,} made-up pairs, {measured.seconds:.0f} s in all"
        self.scored("job/forward", "2,000 pairs, with back-translation", facts)

    def students(self):
        """Each student has half of the teacher's layers, and a quarter of its time."""
        pairs = self.direction("de")
        teacher = self.work / "teacher"
        self.scored("teacher", "teacher", self.train("teacher", "seq2seq", *pairs, "--budget", self.budget))
        pairs += ["--budget", f"{float(self.budget.removesuffix('s')) / 4:.0f}s"]
        half = ["--base", teacher, "--model.keep-layers", "half"]
        self.scored("taught", "student", self.train("taught", "seq2seq", *pairs, *half, "--teacher", teacher))
        self.scored("untaught", "its layers, with no teacher", self.train("untaught", "seq2seq", *pairs, *half))
        config = json.loads((self.work / "taught/model/config.json").read_bytes())
        shape = ["--tokenizer", teacher, "--model.width", config["d_model"], "--model.set"]
        shape += [f"{name}={config[name]}" for name in ("encoder_layers", "decoder_layers")]
        self.scored("alone", "its shape, from nothing", self.train("alone", "seq2seq", *pairs, *shape))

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
    parts = ["exported", "two_languages", "denoising", "whole", "frozen_parts", "students"]
    parts += ["few_alone", "few_sampled", "few_back_translated"]
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--budget", default="240s", help="in seconds, such as 1200s")
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in; a finished one is not trained again")
    parser.add_argument(
        "--options", nargs=argparse.REMAINDER, default=[], help="further options for `whole` and `few_*`"
    )
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            work = arguments.keep or Path(scratch)
            work.mkdir(exist_ok=True)
            getattr(Bench(arguments.data, work, arguments.budget, arguments.options), part)()
            sys.stdout.flush()


if __name__ == "__main__":
    main()
