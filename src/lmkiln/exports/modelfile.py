"""Writes the Modelfile with which Ollama takes a GGUF export."""

import json
import re
from pathlib import Path

from lmkiln.data.tokenizers.chat_messages import PROBE_QUESTION, PROBE_REPLY, PROBE_SYSTEM
from lmkiln.data.tokenizers.chat_template import ChatFormat, template_of
from lmkiln.data.tokenizers.tokenizer import TextTokenizer
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for, output_file, set_aside

_LONGEST_CONTEXT = 4096  # Ollama's own default, which keeps its memory small.
_GO_TEMPLATE = (
    "{{ if .System }}%(before_system)s{{ .System }}%(after_system)s{{ else }}%(opening)s{{ end }}"
    "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}%(prompt)s{{ else }}%(after_question)s{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}%(after_reply)s{{ end }}{{ end }}'
    "{{ end }}"
)


def write_modelfile(export: Path, tokenizer: TextTokenizer, context: int, chats: bool, reporter: Reporter) -> Path:
    """Writes NAME.Modelfile beside the export. One that the user wrote or changed is kept under another name."""
    lines = [f"FROM {_quoted(f'./{export.name}')}", f"PARAMETER num_ctx {min(context, _LONGEST_CONTEXT)}"]
    lines.append("PARAMETER repeat_penalty 1")  # As in `lmkiln generate`.
    template = "{{ .Prompt }}"
    if chats and template_of(tokenizer.folder):
        chat_format = ChatFormat(tokenizer)
        template = _go_template(chat_format, tokenizer)
        lines += [f"PARAMETER stop {_quoted(tokenizer.spelling(token))}" for token in chat_format.stops]
    if template:
        lines.append(f"TEMPLATE {_quoted(template)}")
    else:
        reporter.notice("This chat template can't be put in Ollama's terms. Add a TEMPLATE to the Modelfile.")
    text = "\n".join(lines) + "\n"

    file = export.with_suffix(".Modelfile")
    if file.exists():
        first, _, rest = file.read_bytes().decode(errors="surrogateescape").partition("\n")
        if first != _first_line(rest):
            reporter.notice(f"{file} may hold changes of yours, so it is kept as {set_aside(file)}.")
    with output_file(file) as staging:
        staging.write_bytes(f"{_first_line(text)}\n{text}".encode(errors="surrogateescape"))
    return file


def _first_line(text: str) -> str:
    """Its hash shows later whether the file is still as it was written."""
    return f"# Written by lmkiln ({name_for(text)})"


def _quoted(text: str) -> str:
    return f'"""{text}"""'


def _go_template(chat_format: ChatFormat, tokenizer: TextTokenizer) -> str:
    """Ollama takes Go's templates, not Jinja. This one is put together from what the model's writes around messages."""
    renderer = chat_format.renderer
    turns = [PROBE_QUESTION, PROBE_REPLY, PROBE_QUESTION]
    contents = "|".join(message.content for message in (PROBE_SYSTEM, PROBE_QUESTION, PROBE_REPLY))
    # Ollama puts the start token first itself, if the tokenizer does.
    has_start = len(tokenizer.prompt_ids("a")) > len(tokenizer.ids(["a"])[0])
    start = tokenizer.spelling(tokenizer.start_id) if has_start else ""

    def between(text: str) -> list[str]:
        spelt = renderer.special_token.sub(lambda token: tokenizer.spelling(int(token[1])), text).removeprefix(start)
        return ["{{ " + json.dumps(part, ensure_ascii=False) + " }}" for part in re.split(contents, spelt)]

    plain = between(renderer.probe(turns, to_reply=True))
    with_system = between(renderer.probe([PROBE_SYSTEM, *turns], to_reply=True))
    if len(plain) != len(turns) + 1:
        return ""
    parts = dict(zip(("opening", "after_question", "after_reply", "prompt"), plain, strict=True))
    parts["before_system"] = parts["opening"]
    parts["after_system"] = '{{ "\\n\\n" }}'
    if len(with_system) == len(plain) + 1:  # Otherwise, system text opens the first message.
        parts["before_system"], parts["after_system"] = with_system[:2]
    return _GO_TEMPLATE % parts
