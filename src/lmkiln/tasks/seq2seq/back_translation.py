"""Back-translation (Sennrich et al., 2016): a reverse model makes sources for text in the target language.

Each stage leaves whole files in the output folder, and a stage whose files are there is not done again.
"""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from lmkiln.config.languages import same_language
from lmkiln.config.options import ReadOptions
from lmkiln.config.units import parse_duration
from lmkiln.data.tokenizers.frames import Direction
from lmkiln.hub.names import locate
from lmkiln.tasks.seq2seq.options import BackTranslationOptions
from lmkiln.tasks.seq2seq.reader import Part, PartFinder, in_one_spelling
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for, read_json, reading, staged, write_json

Pair = dict[str, str]
# It marks a made-up source, so that the model need not take it for real text (Caswell et al., 2019).
TAG = "¤ "
# benchmarks/translation.py measures what these give. The first two are shares of a time budget.
_REVERSE_SHARE = 0.2
_TRANSLATING_SHARE = 0.25
_LEAST_REAL_SHARE = 0.25  # The real pairs are repeated until they are this much of the mix.
_LINES_IN_A_PART = 2000
_LINES_AT_ONCE = 250
_MOST_HELD_OUT = 1000


@dataclass(frozen=True)
class BackTranslation:
    """`train` and `load` are the public functions of those names."""

    tables: Sequence[str]
    options: BackTranslationOptions
    out: Path
    train: Callable[..., dict[str, Any]]
    load: Callable[..., Any]
    reporter: Reporter

    def run(self) -> dict[str, Any]:
        """Returns the summary of the last run, with the number of `synthetic_pairs`."""
        options = self.options
        parts, valid, monolingual = self._find()
        direction = parts[0].direction
        self._take_folder([*parts, *valid, *monolingual])
        self._write_pairs(parts, valid)
        budget = parse_duration(options.budget)
        seconds = budget.amount if budget.is_time else math.inf

        reverse = options.reverse
        used = 0.0
        if not reverse:
            self.reporter.say("Stage 1 of 3: training the reverse model.")
            summary = self._train("reverse", "pairs.jsonl", "target,source", direction[::-1], _REVERSE_SHARE * seconds)
            reverse = summary["run"]
            used += summary["train_seconds"]

        self.reporter.say("Stage 2 of 3: translating the monolingual text.")
        done = self._translate(str(reverse), monolingual, direction, _TRANSLATING_SHARE * seconds)
        used += sum(part["seconds"] for part in done)
        synthetic = sum(part["pairs"] for part in done)
        if not synthetic:
            raise InputError("--monolingual gave no pairs: its lines are held out, or translate to nothing. Add more.")
        self._mix(len(done), synthetic)

        self.reporter.say(f"Stage 3 of 3: training on the real pairs and {synthetic:,} made-up ones.")
        left = max(seconds - used, _REVERSE_SHARE * seconds) if budget.is_time else math.inf
        summary = self._train("forward", "mixed.jsonl", "source,target", direction, left)
        return {**summary, "out": str(self.out), "reverse": str(reverse), "synthetic_pairs": synthetic}

    def _find(self) -> tuple[list[Part], list[Part], list[Part]]:
        """Returns the real pairs, the validation pairs and the monolingual text."""
        options = self.options
        if not (options.monolingual and (self.tables or options.source)):
            raise InputError("Give pairs and more text: --source FILE --target FILE --monolingual FILE")
        if len(options.source) != len(options.target) or len(options.valid_source) != len(options.valid_target):
            raise InputError("Give one --target for each --source, and one --valid-target for each --valid-source.")
        for model in filter(None, [options.reverse, options.base]):
            locate(model, "model")
        finder = PartFinder(ReadOptions(), (options.source_language, options.target_language), self.reporter)
        parts = in_one_spelling(finder.tables(self.tables) + finder.aligned(options.source, options.target))
        if len({part.direction for part in parts}) > 1:
            raise InputError("The pairs have several directions. Back-translate one at a time.")
        valid = finder.tables(options.valid) + finder.aligned(options.valid_source, options.valid_target)
        monolingual = PartFinder(ReadOptions(), (None, None), self.reporter).monolingual(options.monolingual, "line")
        target = parts[0].direction[1]
        for part in monolingual:
            if target and part.direction[0] and not same_language(part.direction[0], target):
                raise InputError(f"--monolingual must be in the targets' language, {target}, not {part.direction[0]}.")
        return parts, valid, monolingual

    def _take_folder(self, parts: Sequence[Part]) -> None:
        """Marks a new folder as this job's, and refuses one that is another's."""
        settings = self.options.model_dump(include={"budget", "seed", "source_language", "target_language"})
        corpora = [corpus.name for part in parts for corpus in part.corpora]
        job = name_for(settings, bool(self.options.reverse), bool(self.options.base), corpora)
        marker = self.out / "back-translation.json"
        if not any(self.out.glob("[!.]*")):
            self.out.mkdir(parents=True, exist_ok=True)
            write_json(marker, {"job": job})
        with reading(marker, "Give another --out."):
            is_same = marker.exists() and read_json(marker)["job"] == job
        if not is_same:
            raise InputError(f"{self.out} holds other files, or work on other data or options. Give another --out.")

    def _write_pairs(self, parts: Sequence[Part], valid: Sequence[Part]) -> None:
        """Without validation data, evenly spaced real pairs are held out, since no made-up pair may judge a model."""
        if valid:
            self._write("valid.jsonl", _pairs(valid))
            self._write("pairs.jsonl", _pairs(parts))
            return
        every = max(10, sum(1 for _ in _pairs(parts)) // _MOST_HELD_OUT)
        self._write("valid.jsonl", islice(_pairs(parts), 0, None, every))
        self._write("pairs.jsonl", (pair for number, pair in enumerate(_pairs(parts)) if number % every))

    def _train(self, name: str, data: str, columns: str, direction: Sequence[str | None], seconds: float) -> Any:
        options = self.options
        settings = options.model_dump(include={"base", "seed", "device", "launcher", "config"}, exclude_unset=True)
        return self.train(
            "seq2seq",
            self.out / data,
            valid=self.out / "valid.jsonl",
            data={"column": columns},
            source_language=direction[0],
            target_language=direction[1],
            budget=f"{seconds:.1f}s" if math.isfinite(seconds) else options.budget,
            out=self.out / name,
            **settings,
        )

    def _translate(self, reverse: str, text: Sequence[Part], direction: Direction, seconds: float) -> list[Any]:
        """Translates part after part, until the text or the time ends. Returns each part's pairs and seconds."""
        held_out = {pair["target"] for pair in self._read("valid.jsonl")}
        records = chain.from_iterable(part.read() for part in text)
        lines = (record.texts[0] for record in records if not record.dropped and record.texts[0] not in held_out)
        languages = {"source_language": direction[1], "target_language": direction[0]}
        model = None
        done: list[Any] = []
        for number in count():
            targets = list(islice(lines, _LINES_IN_A_PART))
            if not targets or sum(part["seconds"] for part in done) >= seconds:
                break
            note = self.out / f"synthetic-{number:05}.json"
            if not note.exists():
                model = model or self.load(reverse, device=self.options.device)
                started = time.monotonic()
                sources = model.generate(targets, greedy=True, batch_size=_LINES_AT_ONCE, **languages)
                pairs = [{"source": TAG + x, "target": y} for x, y in zip(sources, targets, strict=True) if x]
                self._write(f"synthetic-{number:05}.jsonl", pairs)
                write_json(note, {"pairs": len(pairs), "seconds": time.monotonic() - started})
            done.append(read_json(note))
        if targets:
            self.reporter.notice("The time for translating is up, so the rest of --monolingual is not used.")
        return done

    def _mix(self, parts: int, synthetic: int) -> None:
        real = sum(1 for _ in self._read("pairs.jsonl"))
        repeats = max(1, round(synthetic / max(1, real) * _LEAST_REAL_SHARE / (1 - _LEAST_REAL_SHARE)))
        names = ["pairs.jsonl"] * repeats + [f"synthetic-{number:05}.jsonl" for number in range(parts)]
        self._write("mixed.jsonl", chain.from_iterable(map(self._read, names)))

    def _write(self, name: str, pairs: Iterable[Pair]) -> None:
        if not (self.out / name).exists():
            with staged(self.out / name) as staging, staging.open("wb") as file:
                file.writelines(json.dumps(pair, ensure_ascii=False).encode() + b"\n" for pair in pairs)

    def _read(self, name: str) -> Iterator[Pair]:
        with reading(self.out / name, "Give another --out."), (self.out / name).open("rb") as file:
            yield from map(json.loads, file)


def _pairs(parts: Sequence[Part]) -> Iterator[Pair]:
    for part in parts:
        yield from ({"source": each.texts[0], "target": each.texts[1]} for each in part.read() if not each.dropped)
