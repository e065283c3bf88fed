"""Has a decoder write a batch of completions, and passes on each one's text as it comes."""

from collections.abc import Sequence

from lmkiln.config.commands import GenerateOptions
from lmkiln.models.builder import quiet_transformers
from lmkiln.models.generation.decoder import DEFAULT_NEW_TOKENS, Decoder, continue_ids, seen_ids
from lmkiln.tasks.chat.replies import LONGEST_REPLY, ChatReplier
from lmkiln.tasks.commands import plain_text
from lmkiln.tasks.completions import Completion

_TOKENS_FOR_SPACING = 4  # Decoded without the prompt's last tokens, a text can lose the space before its first word.


def complete(
    decoder: Decoder, replier: ChatReplier | None, completions: Sequence[Completion], options: GenerateOptions
) -> None:
    """With a `replier`, each is a reply, and otherwise what follows its prompt."""
    if replier:
        prompts = [replier.prompt_ids(each.prompt) for each in completions]
    else:
        prompts = [seen_ids(decoder, plain_text(each.prompt) or "") for each in completions]
    limits = [each.max_tokens or (LONGEST_REPLY if replier else DEFAULT_NEW_TOKENS) for each in completions]
    written: list[list[int]] = [[] for _ in completions]
    decode = decoder.tokenizer.decode

    def text_of(row: int) -> str:
        if replier:
            return decode(written[row]).strip()
        before = prompts[row][-_TOKENS_FOR_SPACING:]
        return decode(before + written[row])[len(decode(before)) :]

    def on_token(row: int, token: int) -> bool:
        completion = completions[row]
        if not completion.has_ended:
            is_end = token in decoder.stops
            if not is_end:
                written[row].append(token)
            completion.prompt_tokens = len(prompts[row])
            completion.tokens = len(written[row])
            completion.is_cut = completion.tokens >= limits[row]
            completion.update(text_of(row), is_end or completion.is_cut or not completion.is_wanted())
        return completion.has_ended

    with quiet_transformers():
        continue_ids(decoder, prompts, options.model_copy(update={"max_new_tokens": max(limits)}), on_token)
    for row, completion in enumerate(completions):
        if not completion.has_ended:
            completion.update(text_of(row), is_whole=True)
