"""Writes a tokenizer as llama.cpp stores it: byte-level BPE, or SentencePiece's BPE."""

from typing import Any

from lmkiln.data.tokenizers.chat_template import ChatFormat, template_of
from lmkiln.data.tokenizers.tokenizer import SPLIT_PATTERN, TextTokenizer
from lmkiln.util.files import read_json

TokenizerJson = dict[str, Any]

_QWEN2_PATTERN = SPLIT_PATTERN.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
# The steps of a pre-tokenizer, and llama.cpp's name for them.
_SPLITS = {
    ("ByteLevel with its own split",): "gpt-2",
    ("Digits", "ByteLevel with its own split"): "smollm",
    (SPLIT_PATTERN, "ByteLevel"): "qwen35",
    (_QWEN2_PATTERN, "ByteLevel"): "qwen2",
    (_QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), "ByteLevel"): "llama-bpe",
}
_BYTE_PIECES = {f"<0x{byte:02X}>" for byte in range(256)}
_MARK_START = {"type": "Prepend", "prepend": "▁"}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def is_supported(tokenizer: TextTokenizer) -> bool:
    """Tells whether llama.cpp would split text as this tokenizer does."""
    content = read_json(tokenizer.folder / "tokenizer.json")
    return content["model"]["type"] == "BPE" and bool(_split_name(content) or _prepend_scheme(content))


def _steps(content: TokenizerJson, stage: str, members: str) -> list[dict[str, Any]]:
    """Returns the steps of the normalizer or the pre-tokenizer, which may be nothing, one step or a sequence."""
    if not content[stage]:
        return []
    return list(content[stage].get(members, [content[stage]]))


def _split_name(content: TokenizerJson) -> str | None:
    """Returns llama.cpp's name for a byte-level pre-tokenizer, or None if it has none like this."""

    def described(step: dict[str, Any]) -> str:
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            return "ByteLevel with its own split" if step.get("use_regex", True) else "ByteLevel"
        if step["type"] == "Split":
            return str(step["pattern"].get("Regex"))
        return "Digits" if step.get("individual_digits") else ""

    if _steps(content, "normalizer", "normalizers") not in ([], [{"type": "NFC"}]):
        return None
    return _SPLITS.get(tuple(map(described, _steps(content, "pre_tokenizer", "pretokenizers"))))


def _prepend_scheme(content: TokenizerJson) -> str | None:
    """Returns where a SentencePiece tokenizer puts a space before text, or None unless llama.cpp can follow it."""
    model = content["model"]
    if not (model.get("byte_fallback") and model["vocab"].keys() >= _BYTE_PIECES):
        return None
    match _steps(content, "normalizer", "normalizers"), _steps(content, "pre_tokenizer", "pretokenizers"):
        case [], [{"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": str(scheme)}]:
            return scheme
        case normalizers, [] if normalizers == [_MARK_START, _MARK_SPACES]:  # As transformers 4 wrote it.
            return "always"
    return None


def add_tokenizer(writer: Any, tokenizer: TextTokenizer, size: int) -> None:
    """Adds the tokenizer to a `gguf.GGUFWriter`, with its vocabulary padded to `size`."""
    from gguf import TokenType

    content = read_json(tokenizer.folder / "tokenizer.json")
    template = template_of(tokenizer.folder)
    spellings = [tokenizer.spelling(number) for number in range(size)]
    merges = [each.split(" ") if isinstance(each, str) else each for each in content["model"]["merges"]]
    token_types = [TokenType.NORMAL if each else TokenType.UNUSED for each in spellings]
    for token in content["added_tokens"]:
        token_types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    if scheme := _prepend_scheme(content):
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_scores(spellings, merges))
        # llama.cpp puts the space after every special token too, or nowhere. A chat is full of such tokens.
        writer.add_add_space_prefix(scheme == "always" or (scheme == "first" and not template))
        for number, spelling in enumerate(spellings):
            if spelling in _BYTE_PIECES:
                token_types[number] = TokenType.BYTE
        if tokenizer.unknown_id is not None:
            writer.add_unk_token_id(tokenizer.unknown_id)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_split_name(content))
        writer.add_token_merges(list(map(" ".join, merges)) or ["ĀĀ ĀĀ"])  # It insists on one. This can never apply.
    writer.add_token_list([each or f"[PAD{number}]" for number, each in enumerate(spellings)])
    writer.add_token_types(token_types)
    writer.add_bos_token_id(tokenizer.start_id)
    writer.add_eos_token_id(tokenizer.end_id)
    writer.add_add_bos_token(len(tokenizer.prompt_ids("a")) > len(tokenizer.ids(["a"])[0]))
    if template:
        writer.add_chat_template(template)
        writer.add_eot_token_id(ChatFormat(tokenizer).reply_end)


def _scores(spellings: list[str], merges: list[list[str]]) -> list[float]:
    """Returns scores that follow the merges' order, since SentencePiece first joins the highest-scoring piece."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    return [-float(ranks.get(each, len(merges))) for each in spellings]
