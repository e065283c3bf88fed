"""Shell completion. The shell asks `lmkiln --complete WORDS...`, and falls back on file names."""

from collections.abc import Sequence

from lmkiln.cli.parser import COMMANDS, choices_of, flags_of
from lmkiln.config.loader import fields_of, flag
from lmkiln.tasks import TASKS
from lmkiln.util.errors import InputError

_SCRIPTS = {
    "bash": """_lmkiln() { COMPREPLY=($(lmkiln --complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)); }
complete -o default -F _lmkiln lmkiln""",
    "zsh": """_lmkiln() {
  local -a found=(${(f)"$(lmkiln --complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  compadd -a found || _files
}
compdef _lmkiln lmkiln""",
    "fish": """function __lmkiln
    set -l typed (commandline -ct)
    lmkiln --complete (commandline -opc)[2..] "$typed" 2>/dev/null
end
complete -c lmkiln -a '(__lmkiln)'""",
}


def script(shell: str) -> str:
    if shell not in _SCRIPTS:
        raise InputError(f"--completion takes the shell's name: {', '.join(_SCRIPTS)}.")
    return _SCRIPTS[shell]


def completions(words: Sequence[str]) -> list[str]:
    *before, typed = words or [""]
    return [word for word in _candidates(before, typed) if word.startswith(typed)]


def _candidates(before: list[str], typed: str) -> Sequence[str]:
    if not before:
        return list(COMMANDS)
    if before[0] not in COMMANDS:
        return []
    if typed.startswith("-"):
        return flags_of(before[0])
    if len(before) == 1:
        return {"train": list(TASKS), "prepare": list(TASKS), "cache": ["clear"]}.get(before[0], [])
    return [
        each
        for key, info in fields_of(COMMANDS[before[0]].options)
        if flag(key) == before[-1]
        for each in choices_of(info.annotation)
    ]
