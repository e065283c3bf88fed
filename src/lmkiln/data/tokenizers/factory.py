"""Puts a tokenizer in the cache: one trained on the text, plain bytes, or a published one."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from lmkiln.config.checks import SMALLEST_VOCABULARY
from lmkiln.data.cache.entries import cached
from lmkiln.data.cache.manifest import Manifest
from lmkiln.data.tokenizers.chat_template import REPLY_END, ROLE_TOKENS, START, TEMPLATE, ChatFormat, template_of
from lmkiln.data.tokenizers.chat_tools import with_room_for_tools
from lmkiln.data.tokenizers.controls import spellings
from lmkiln.data.tokenizers.extension import add_pieces, add_special_tokens
from lmkiln.data.tokenizers.frames import FRAMING_FILE, Direction, Framer, Framing
from lmkiln.data.tokenizers.marian import convert_marian
from lmkiln.data.tokenizers.needs import PLAIN, TokenizerNeeds
from lmkiln.data.tokenizers.survey import Survey
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.data.tokenizers.trainer import END_TOKEN, MASK_TOKEN, train_tokenizer
from lmkiln.hub.names import explain_loading, locate
from lmkiln.hub.snapshots import is_on_hub, pin
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter
from lmkiln.util.files import checksum, read_json, staged, write_json, write_text

_SAMPLE_CHARACTERS_PER_TOKEN = 2000  # An estimate: enough text for the rarest tokens to be seen many times.
_READY = ("tokenizer.json", "tokenizer_config.json")
_TOKENIZER_FILES = ("*token*", "vocab*", "merges*", "*.model", "*.spm", "chat_template*")


def new_tokenizer(
    survey: Survey, size: int, reporter: Reporter, needs: TokenizerNeeds, kind: str, lowercase: bool
) -> TextTokenizer:
    """Returns a tokenizer of this kind and size, trained on the survey's sample."""

    def make(folder: Path) -> None:
        reporter.phase("training the tokenizer", opaque=True)
        train_tokenizer(survey.sample(size * _SAMPLE_CHARACTERS_PER_TOKEN), size, needs, kind, lowercase, folder)

    about = f"{size:,} tokens, from {survey.about}"
    return _tokenizer([survey.name, size, needs.name, kind, lowercase], about, make, reporter)


def named_tokenizer(name: str, reporter: Reporter, needs: TokenizerNeeds = PLAIN) -> TextTokenizer:
    """Returns "bytes", or a saved or published tokenizer, with any special token added that the model needs."""

    def make(folder: Path) -> None:
        source = pin(place, "tokenizer", reporter).fetch_settings(reporter) if is_published else place
        reporter.phase("loading the tokenizer", opaque=True)
        if name == "bytes":
            train_tokenizer([], SMALLEST_VOCABULARY, needs, "bpe", False, folder)
        else:
            _import(source, needs, folder)

    place = name if name == "bytes" else locate(name, "tokenizer")
    is_published = name != "bytes" and is_on_hub(place)
    key: Any = place
    if is_published:
        with suppress(InputError):  # An earlier version's entry has the bare name. If there is none, `make` raises.
            key = pin(place, "tokenizer", reporter).name
    elif name != "bytes":
        path = Path(place)
        files = [path] if path.is_file() else [file for pattern in _TOKENIZER_FILES for file in path.glob(pattern)]
        if needs.has_frames:
            files += [path / FRAMING_FILE, path / "config.json"]
        key = sorted(checksum(file) for file in files if file.is_file())
    return _tokenizer(["named", key, needs.name], name, make, reporter)


def framed_tokenizer(
    tokenizer: TextTokenizer,
    directions: list[Direction],
    prefix: str | None,
    special: list[str],
    controls: Sequence[str],
    pieces: int | None,
    survey: Survey,
    reporter: Reporter,
) -> TextTokenizer:
    """Returns the tokenizer with the tags, special tokens and new pieces that a run needs, and a frame for each
    direction.
    """
    tags = Framer(tokenizer).missing_tags(directions, prefix)
    if tags and Framing.of(tokenizer.folder).family != "lmkiln":
        reporter.notice(f"The base model gets new language tags: {' '.join(tags)}")

    def make(folder: Path) -> None:
        reporter.phase("extending the tokenizer", opaque=True)
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            tokenizer.copy_to(scratch)
            if pieces:
                add_pieces(scratch, survey.sample(0), pieces)
            add_special_tokens(scratch, tags + special + spellings(controls))
            extended = TextTokenizer(scratch)
            framer = Framer(extended)
            frames = [framer.frame(direction, directions, prefix) for direction in directions]
            frames = [frame.controlled(dict.fromkeys(controls, 1.0), extended) for frame in frames]
            write_json(scratch / FRAMING_FILE, framer.framing.model_copy(update={"frames": frames}).model_dump())
            _copy(scratch.iterdir(), folder)

    key = [tokenizer.folder.name, directions, prefix, special, list(controls), pieces, pieces and survey.name]
    return _tokenizer(key, f"{tokenizer.size:,} tokens and language tags, for {survey.about}", make, reporter)


def chat_tokenizer(tokenizer: TextTokenizer, reporter: Reporter, has_tools: bool = False) -> TextTokenizer:
    """Returns the tokenizer with its own chat template or else lmkiln's, with room for tools if the data has any."""
    own = template_of(tokenizer.folder)
    if not own:
        tokenizer = _with_our_template(tokenizer, reporter)
    if not has_tools:
        return tokenizer
    template = with_room_for_tools(ChatFormat(tokenizer).renderer)
    if template == own:
        return tokenizer
    if own:
        reporter.notice(
            "The model's chat template would leave out tools, their calls or their results. "
            "The saved template writes them into the messages' text."
        )
    return extended_tokenizer(tokenizer, [], reporter, {"chat_template": template})


def _with_our_template(tokenizer: TextTokenizer, reporter: Reporter) -> TextTokenizer:
    adds_start_token = len(tokenizer.prompt_ids("a")) > len(tokenizer.ids(["a"])[0])
    opening = START if adds_start_token else ""
    # Stock apply_chat_template finds the template's tokens by their spelling.
    settings = {"chat_template": opening + TEMPLATE, "split_special_tokens": False}
    return extended_tokenizer(tokenizer, [*ROLE_TOKENS.values(), REPLY_END], reporter, settings)


def extended_tokenizer(
    tokenizer: TextTokenizer, special: Sequence[str], reporter: Reporter, settings: dict[str, Any] | None = None
) -> TextTokenizer:
    """Returns the tokenizer with these special tokens added, and these settings in its tokenizer_config.json."""
    if not (special or settings):
        return tokenizer

    def make(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            tokenizer.copy_to(scratch)
            add_special_tokens(scratch, special)
            config_file = scratch / "tokenizer_config.json"
            write_json(config_file, read_json(config_file) | (settings or {}))
            if settings and "chat_template" in settings and (scratch / "chat_template.jinja").exists():
                write_text(scratch / "chat_template.jinja", settings["chat_template"])  # That file wins.
            _copy(scratch.iterdir(), folder)

    key = [tokenizer.folder.name, list(special), settings]
    return _tokenizer(key, f"{tokenizer.size:,} tokens and {len(special)} more", make, reporter)


def _tokenizer(key: list[Any], about: str, make: Callable[[Path], None], reporter: Reporter) -> TextTokenizer:
    """Returns the cached tokenizer with this key. If there is none, `make` writes its files."""

    def fill(folder: Path) -> Manifest:
        make(folder)
        return {}

    folder, _ = cached("tokenizer", key, about, fill, reporter)
    return TextTokenizer(folder)


def _is_ready(source: Path, needs: TokenizerNeeds) -> bool:
    """Tells whether it is a plain tokenizer with all that the model needs, which saves importing transformers."""
    try:
        config = read_json(source / "tokenizer_config.json")
        return bool(
            config["tokenizer_class"] == "PreTrainedTokenizerFast"
            and "split_special_tokens" in config
            and not needs.has_frames
            and (not needs.masks or "mask_token" in config)
            and {config["eos_token"], config["pad_token"]}
            <= Tokenizer.from_file(str(source / "tokenizer.json")).get_vocab().keys()
        )
    except Exception:  # tokenizers raises plain Exception. The full import will explain what is wrong.
        return False


def _published_framing(place: str, tokenizer: Any) -> Framing:
    """Returns how a published encoder-decoder frames its texts, as its tokenizer's class and its config show."""
    import transformers

    name = type(tokenizer).__name__.removesuffix("Fast").removesuffix("Tokenizer")
    family = {"MBart": "mbart", "MBart50": "mbart50", "Nllb": "mbart50", "Marian": "marian", "T5": "t5"}.get(name)
    if Path(place).is_file() or (Path(place).is_dir() and not (Path(place) / "config.json").exists()):
        return Framing(
            family=family or "lmkiln", decoder_start=tokenizer.pad_token_id if name in ("T5", "Marian") else None
        )
    config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
    start = getattr(config, "decoder_start_token_id", None)
    if family is None:
        family = "plain" if config.is_encoder_decoder else "lmkiln"
    return Framing(family=family, decoder_start=start)


def _copy(files: Iterable[Path], folder: Path) -> None:
    """Copies files into a cache entry, where each must appear whole."""
    for file in files:
        with staged(folder / file.name) as staging:
            staging.write_bytes(file.read_bytes())


def _import(place: str, needs: TokenizerNeeds, folder: Path) -> None:
    """Writes the tokenizer at `place` into the folder, through transformers unless it is ready as it is."""
    if needs.has_frames and (Path(place) / FRAMING_FILE).exists():
        not_the_tokenizers = ("config.json", "generation_config.json", "README.md")
        files = (file for file in Path(place).glob("[!.]*") if file.name not in not_the_tokenizers and file.is_file())
        _copy((file for file in files if ".safetensors" not in file.name), folder)
        return
    if _is_ready(Path(place), needs):
        _copy([*(Path(place) / name for name in _READY), *Path(place).glob("chat_template.jinja")], folder)
        return
    import transformers

    tokenizer: Any
    with explain_loading(place, "tokenizer"):
        if Path(place).is_file():
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=place)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        is_marian = type(tokenizer).__name__ == "MarianTokenizer"
        if not (tokenizer.is_fast or is_marian) or len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise ValueError("it has no vocabulary that the tokenizers library can read")
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": tokenizer.sep_token or END_TOKEN})
    if needs.pads and tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if needs.masks and tokenizer.mask_token is None:
        tokenizer.add_special_tokens({"mask_token": transformers.AddedToken(MASK_TOKEN, lstrip=True, special=True)})
        tokenizer.split_special_tokens = False
        tokenizer.init_kwargs["split_special_tokens"] = False
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        with explain_loading(place, "tokenizer"):
            if is_marian:
                convert_marian(Path(scratch))
            if needs.has_frames:
                write_json(Path(scratch) / FRAMING_FILE, _published_framing(place, tokenizer).model_dump())
        _copy((path for path in Path(scratch).iterdir() if path.is_file()), folder)
