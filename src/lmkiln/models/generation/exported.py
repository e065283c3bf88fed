"""Runs a folder that `export --to ctranslate2` wrote."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from lmkiln.config.commands import DecodingOptions, GenerateOptions
from lmkiln.data.tokenizers.frames import Frame, Pair
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.hub.names import explain_loading
from lmkiln.models.generation.decoder import OnToken, search_of
from lmkiln.models.generation.encoder_decoder import Output, beams_for, output_limit
from lmkiln.util import machine
from lmkiln.util.errors import InputError, import_extra
from lmkiln.util.events import Reporter
from lmkiln.util.files import read_json

FACTS_FILE = "lmkiln.json"
_SEARCHED_AT_ONCE = 32  # It bounds the memory that each core's search takes.


class Facts(BaseModel):
    """Holds what lmkiln needs to know of an export, and CTranslate2's own files don't say."""

    role: str  # The name of the model's kind.
    context: int
    vocab_size: int
    stops: list[int]
    chats: bool

    @classmethod
    def at(cls, place: str | Path) -> "Facts | None":
        """Returns the facts in this folder, or None if it is not an export."""
        file = Path(place) / FACTS_FILE
        with explain_loading(str(place), "model"):
            return cls(**read_json(file)) if file.exists() else None


class _Exported:
    """Starts one of CTranslate2's runtimes, on a GPU if that works."""

    _sides = 1  # How many sequences it scores together.

    def __init__(
        self, folder: Path, device: str, reporter: Reporter | None, runtime_class: str, **threads: int
    ) -> None:
        self.library = import_extra("ctranslate2", "ctranslate2", "An exported model")
        facts = Facts.at(folder)
        assert facts
        if device == "mps":
            raise InputError("CTranslate2 can't use Apple's GPU. Leave out --device.")
        start = partial(getattr(self.library, runtime_class), str(folder), **threads)
        with explain_loading(str(folder), "model"):
            self.tokenizer = TextTokenizer(folder)
            on_gpu = self._on_gpu(start, device, reporter or Reporter())
            self._runtime = start("cpu") if on_gpu is None else on_gpu
        self.context = facts.context
        self.chats = facts.chats
        self.stops = set(facts.stops)
        self._unused = list(range(self.tokenizer.size, facts.vocab_size))

    def _on_gpu(self, start: Callable[..., Any], device: str, reporter: Reporter) -> Any:
        """Returns a runtime on the GPU, or None if the CPU is to be used.

        CTranslate2 loads its version of cuBLAS only at its first matmul, so a tiny batch is tried.
        """
        if device == "cpu" or (device == "auto" and not self.library.get_cuda_device_count()):
            return None
        rows = [self._names([self.tokenizer.end_id] * 2)]
        try:
            runtime = start("cuda", device_index=int(device.partition(":")[2] or 0))
            runtime.score_batch(*[rows] * self._sides)
        except (RuntimeError, ValueError) as error:
            problem = f"CTranslate2 can't use the GPU: {error}\nIt needs CUDA 12's cuBLAS on the library path."
            if device != "auto":
                raise InputError(f"{problem} Or give --device cpu.") from error
            reporter.notice(f"Running on the CPU. {problem}")
            return None
        return runtime

    def _names(self, ids: Sequence[int]) -> list[str]:
        """Returns the tokens' spellings, which CTranslate2 takes in place of ids."""
        return [self.tokenizer.spelling(number) or f"<unused {number}>" for number in ids]

    def seed(self, seed: int) -> None:
        self.library.set_random_seed(seed % 2**32)

    def _sampling(self, settings: dict[str, Any] | None) -> dict[str, Any]:
        """Returns the settings under CTranslate2's names. It would refuse a `top_k` beyond the vocabulary."""
        if not settings:
            return {}
        return {
            "sampling_temperature": settings["temperature"],
            "sampling_topk": min(settings["top_k"], self.tokenizer.size),
            "sampling_topp": settings["top_p"],
        }


class ExportedDecoder(_Exported):
    """Continues and scores texts with an exported decoder."""

    def __init__(self, folder: Path, device: str, reporter: Reporter | None = None) -> None:
        super().__init__(folder, device, reporter, "Generator", intra_threads=machine.thread_count())

    def extend(
        self, windows: list[list[int]], count: int, options: GenerateOptions, on_token: OnToken
    ) -> list[list[int]]:
        beams, samples = search_of(options)
        found = []
        for row, window in enumerate(windows):  # In a batch, it would count the longer prompts' tokens as new ones.
            (result,) = self._runtime.generate_batch(
                [self._names(window)],
                beam_size=beams,
                length_penalty=options.length_penalty,
                no_repeat_ngram_size=options.no_repeat_ngram,
                repetition_penalty=options.repetition_penalty,
                max_length=count,
                include_prompt_in_result=False,
                end_token=sorted(self.stops),
                return_end_token=True,
                suppress_sequences=[[name] for name in self._names(self._unused)],
                callback=(lambda step, row=row: bool(on_token(row, step.token_id))) if on_token else None,
                **self._sampling(options.model_dump(include={"temperature", "top_k", "top_p"}) if samples else None),
            )
            found.append(result.sequences_ids[0])
        return found

    def token_scores(self, rows: Sequence[Sequence[int]]) -> list[list[float]]:
        """Returns the log probability of each token of each row, but for the first."""
        return [each.log_probs for each in self._runtime.score_batch(list(map(self._names, rows)), max_input_length=0)]


class ExportedTranslator(_Exported):
    """Translates and scores pairs with an exported encoder-decoder."""

    _sides = 2
    batch_size = 1024  # It makes its own batches from these, one for each core.

    def __init__(self, folder: Path, device: str, reporter: Reporter | None = None) -> None:
        super().__init__(folder, device, reporter, "Translator", inter_threads=machine.thread_count(), intra_threads=1)
        # Where CTranslate2 supplies a prompt's first token itself, it must not be given that again.
        self._skipped = int(read_json(folder / "config.json")["decoder_start_token"] is not None)

    def translate(
        self,
        frame: Frame,
        sources: Sequence[list[int]],
        options: DecodingOptions,
        best: int,
        sampling: dict[str, Any] | None,
    ) -> list[list[Output]]:
        """Returns the `best` outputs of each source, which is already in its frame."""
        limits = [output_limit(self.context, frame, each, options) for each in sources]
        given = len(frame.prompt) - 1  # So many tokens of each hypothesis are the prompt's.
        prefix = self._names(frame.prompt[self._skipped :])
        results = self._runtime.translate_batch(
            list(map(self._names, sources)),
            [prefix] * len(sources) if prefix else None,
            max_batch_size=_SEARCHED_AT_ONCE,
            beam_size=beams_for(options, best, sampling),
            num_hypotheses=best,
            length_penalty=options.length_penalty,
            no_repeat_ngram_size=options.no_repeat_ngram,
            repetition_penalty=options.repetition_penalty,
            max_input_length=0,
            min_decoding_length=0,
            max_decoding_length=max(limits) + given + 1,
            suppress_sequences=[[name] for name in self._names(self._unused)],
            return_scores=best > 1,
            **self._sampling(sampling),
        )
        return [
            [
                (list(map(self.tokenizer.token_id, names[given:][:limit])), score)
                for names, score in zip(result.hypotheses, result.scores or [None], strict=True)
            ]
            for result, limit in zip(results, limits, strict=True)
        ]

    def token_scores(self, pairs: Sequence[Pair]) -> list[list[float]]:
        """Returns the log probability of each token of each target."""
        sources = [self._names(frame.around(source, self.context)) for frame, source, _ in pairs]
        targets = [self._names((frame.prompt + target)[self._skipped : self.context]) for frame, _, target in pairs]
        results = self._runtime.score_batch(sources, targets, max_input_length=0)
        return [each.log_probs[len(pair[0].prompt) - 1 :] for each, pair in zip(results, pairs, strict=True)]
