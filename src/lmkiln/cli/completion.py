"""Shell completion. The shell asks `lmkiln --complete WORDS...`, and falls back on file names."""

from collections.abc import Sequence

from lmkiln.cli.catalog import COMMANDS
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
    """Returns the code that sets up completion in this shell."""
    if shell not in _SCRIPTS:
        raise InputError(f"--completion takes the shell's name: {', '.join(_SCRIPTS)}.")
    return _SCRIPTS[shell]


def completions(words: Sequence[str]) -> list[str]:
    """Returns what the last of these words, which is being typed, could become."""
    *before, typed = words or [""]
    return [word for word in _candidates(before, typed) if word.startswith(typed)]


def _candidates(before: list[str], typed: str) -> Sequence[str]:
    """Imports only as much as the answer needs, since a person waits for it."""
    if not before:
        return list(COMMANDS)
    name, *arguments = before
    if name not in COMMANDS:
        return []
    command = COMMANDS[name]
    if not arguments and not typed.startswith("-"):
        if command.takes_task:
            from lmkiln.tasks import TASKS

            return list(TASKS)
        return ["clear"] if name == "cache" else []

    from lmkiln.cli.flags import flags_of
    from lmkiln.cli.help_pages import flags_for_task

    flags = flags_for_task(name, arguments[0]) if command.takes_task and arguments else flags_of(command)
    if typed.startswith("-"):
        return [spelling for flag in flags for spelling in flag.spellings]
    return [choice for flag in flags if flag.name == arguments[-1] for choice in flag.choices]
