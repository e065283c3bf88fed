"""The child process. It is configured by a run folder, does one job, and reports to its supervisor."""

import os
import sys
import traceback
from contextlib import suppress

from lmkiln.supervisor.channel import Channel
from lmkiln.supervisor.failures import explanation, is_full_disk, is_lack_of_memory
from lmkiln.util.errors import InputError, LmkilnError, first_line
from lmkiln.util.events import Reporter
from lmkiln.util.own_code import own_error


def main() -> None:
    channel = Channel()
    reporter = Reporter(channel.send)
    try:
        from lmkiln.supervisor.launchers import run_job

        reporter.emit("result", value=run_job(channel.job, reporter, lambda: channel.stop_requested))
    except Exception as error:
        _report(error, reporter, channel.is_trying)
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(0)  # All is saved, and libraries' exit handlers can hang or take seconds.


def _report(error: Exception, reporter: Reporter, is_trying: bool) -> None:
    """Sends an `error` event, which ends the run, or a `crash`, after which the supervisor starts another worker."""
    short_of_memory = is_lack_of_memory(error)
    final = None
    if not short_of_memory:
        final = own_error(error) or _lasting_failure(error, is_trying)
    if final:
        reporter.emit("error", message=str(final), status=final.status)
        return
    with suppress(OSError):  # The log's disk may be full.
        traceback.print_exc()
    cause = f"{type(error).__name__}: {first_line(error)}".removesuffix(": ")
    reporter.emit("crash", cause=cause, short_of_memory=short_of_memory, may_be_a_bug=not explanation(error))


def _lasting_failure(error: Exception, is_trying: bool) -> LmkilnError | None:
    """Returns the explanation of an error that another worker would only meet again."""
    if isinstance(error, LmkilnError) or is_full_disk(error):
        return explanation(error)
    # A compiler whose own files can't be used is done without, and a cache entry that has gone is made again.
    if is_trying or isinstance(error, FileNotFoundError):
        return None
    # What is not the input's fault, such as a network disk's hiccup, may pass.
    explained = explanation(error)
    return explained if isinstance(explained, InputError) else None


if __name__ == "__main__":
    main()
