"""The child process. It is configured by a run folder, does one job, and reports to its supervisor."""

import os
import sys
import traceback

from lmkiln.errors import LmkilnError
from lmkiln.events import Reporter
from lmkiln.own_code import own_error
from lmkiln.runtime.channel import Channel


def main() -> None:
    channel = Channel()
    reporter = Reporter(channel.send)
    try:
        from lmkiln.runtime import jobs

        reporter.emit("result", value=jobs.run(channel.job, reporter, lambda: channel.stop_requested))
    except Exception as error:
        if explained := own_error(error) or (error if isinstance(error, LmkilnError) else None):
            reporter.emit("error", message=str(explained), status=explained.status)
        else:
            traceback.print_exc()
            first_line = (str(error).strip().splitlines() or [""])[0][:300]
            reporter.emit("crash", cause=f"{type(error).__name__}: {first_line}")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # All is saved, and libraries' exit handlers can hang or take seconds.


if __name__ == "__main__":
    main()
