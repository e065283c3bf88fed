"""Uses a finished decoder: to continue text, to chat, or to be scored."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any

from lmkiln.config.commands import EvaluateOptions, GenerateOptions
from lmkiln.config.loader import flag
from lmkiln.data.reading.corpus import Corpus
from lmkiln.data.tokenizers.chat_template import ChatFormat, template_of
from lmkiln.data.tokenizers.long_texts import portions
from lmkiln.models.builder import quiet_transformers
from lmkiln.models.generation.decoder import Decoder, StockDecoder, continue_texts, inputs_at_once, seen_ids
from lmkiln.models.generation.exported import ExportedDecoder
from lmkiln.tasks import chat
from lmkiln.tasks.causal.completing import complete
from lmkiln.tasks.causal.task import CausalBatches
from lmkiln.tasks.chat.reader import holds_conversations
from lmkiln.tasks.chat.replies import ChatReplier
from lmkiln.tasks.commands import About, ModelCommands, Prompt, Replier, evaluate_task, plain_text, row_length, seed_of
from lmkiln.tasks.completions import Completion
from lmkiln.tasks.prefer.evaluation import evaluate_pairs
from lmkiln.tasks.prefer.recognition import holds_pairs
from lmkiln.tasks.questions.reader import holds_questions, questions_in
from lmkiln.tasks.questions.scores import Examiner
from lmkiln.util.errors import InputError

_FOR_ENCODER_DECODERS = ("source_language", "target_language", "prefix", "n_best", "score")
_PROMPTS_AT_ONCE = 16


class DecoderCommands(ModelCommands):
    """Serves `generate` and `evaluate` for a decoder."""

    def open(self, device: str) -> None:
        self._decoder(device)

    def about(self, device: str) -> About:
        _, replier = self._open(GenerateOptions(device=device))
        return About("converse" if replier else "complete")

    def complete(self, completions: Sequence[Completion], options: GenerateOptions) -> None:
        complete(*self._open(options), completions, options)

    def generate(
        self, prompts: Iterable[Prompt | None], targets: Iterable[str] | None, options: GenerateOptions
    ) -> Iterator[str]:
        decoder, replier = self._open(options)
        cut = 0
        size = options.batch_size or inputs_at_once(_PROMPTS_AT_ONCE, options.beams or 1)
        for batch in portions(prompts, size, lambda prompt: len(prompt or "")):
            given = [prompt for prompt in batch if prompt is not None]
            texts = [] if replier else [plain_text(prompt) or "" for prompt in given]
            cut += sum(len(seen_ids(decoder, text)) >= decoder.context for text in texts)
            with quiet_transformers():
                outputs = iter(replier.replies(given) if replier else continue_texts(decoder, texts, options))
            yield from ("" if prompt is None else next(outputs) for prompt in batch)
        if replier:
            cut = replier.cut_prompts
        if cut:
            self.reporter.notice(
                f"Prompts longer than the context of {decoder.context} tokens: {cut}. The model saw only their ends."
            )

    def conversation(self, options: GenerateOptions) -> Replier | None:
        _, replier = self._open(options)
        return replier.stream if replier else None

    def _open(self, options: GenerateOptions) -> tuple[Decoder, ChatReplier | None]:
        """Returns the loaded decoder, and a replier if it is to chat."""
        given = [name for name in _FOR_ENCODER_DECODERS if getattr(options, name) not in (None, 1)]
        given += [f"control.{name}" for name in options.control.values()]
        if given:
            raise InputError(f"{flag(given[0])} is for an encoder-decoder, which {self.place} is not. Leave it out.")
        decoder = self._decoder(options.device)
        decoder.seed(seed_of(options))
        has_template = bool(template_of(decoder.tokenizer.folder))
        chats = options.chat
        if chats is None:
            chats = (has_template and decoder.chats) or options.system is not None or options.tools is not None
        if chats and not has_template:
            raise InputError(
                "This model has no chat template. Leave out --chat, --system and --tools, or see `lmkiln train chat`."
            )
        if not chats:
            return decoder, None
        chat_format = self.kept("format", options.device, lambda: ChatFormat(decoder.tokenizer, self.reporter))
        decoder = copy(decoder)  # A reply ends at more tokens than plain text does.
        decoder.stops = decoder.stops | set(chat_format.stops)
        return decoder, ChatReplier(decoder, chat_format, options)

    def _decoder(self, device: str) -> Decoder:
        if self.is_export:
            return self.kept("export", device, lambda: ExportedDecoder(Path(self.place), device, self.reporter))
        return StockDecoder(*self.load(device))

    def compares_with_base(self, corpus: Corpus | None) -> bool:
        return corpus is not None and holds_pairs(corpus)

    def evaluate(self, corpus: Corpus, options: EvaluateOptions) -> dict[str, Any]:
        """The data decides what is scored: preferences, a choice among endings, replies, or all of a text."""
        if holds_pairs(corpus):
            return evaluate_pairs(self, corpus, options)
        loaded = self.load(options.device)
        if holds_questions(corpus):
            length = row_length(loaded.model, options, CausalBatches.longest_default_row)
            return Examiner(*loaded, self.spec.kind, length, self.reporter).scores(questions_in(corpus))
        has_template = bool(template_of(loaded.tokenizer.folder))
        chats = has_template and holds_conversations(corpus.files[0], corpus.options, self.reporter)
        return evaluate_task(chat.SPEC if chats else self.spec, loaded, corpus, options)
