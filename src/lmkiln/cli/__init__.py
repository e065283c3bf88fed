"""The command line: parse, call, print."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from lmkiln.errors import LmkilnError


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        from lmkiln.cli import completion
        from lmkiln.cli.parsing import parse

        words = list(sys.argv[1:] if arguments is None else arguments)
        if words[:1] in (["--completion"], ["--complete"]):
            is_script = words[0] == "--completion"
            print(
                *[completion.script(" ".join(words[1:]))] if is_script else completion.completions(words[1:]), sep="\n"
            )
            return 0
        invocation = parse(words)
        from lmkiln.cli.commands import run

        return run(invocation)
    except LmkilnError as error:
        print(error if error.status > 128 else f"Error: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
