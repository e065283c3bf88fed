import os
import subprocess
import sys
from contextlib import suppress

from support import TINY, posix_only

from lmkiln.api.display import display


@posix_only
def test_a_terminal_gets_the_live_display(kiln, text):
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "lmkiln", "train", "causal", text, *TINY, "--budget", "5s"]
    environment = kiln.environment | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(command, cwd=kiln.folder, env=environment, stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert process.wait() == 0
    for part in (b"\x1b[2K", b"training", b"% step", b"loss", b"tokens/s", b"left", b"Sample:"):
        assert part in shown


def test_text_from_data_cannot_steer_the_terminal(capsys):
    with display() as show:
        show({"kind": "notice", "text": "[red]a\x1b[2Jb"})
    assert capsys.readouterr().err == "Notice: [red]a\ufffd[2Jb\n"


def test_a_validation_does_not_shorten_the_time_left(capsys):
    def step(seconds, fraction, **more):
        row = {"step": seconds, "seconds": seconds, "tokens": 100 * seconds, "loss": 1.0}
        return {"kind": "step", **row, "fraction": fraction, "budget_seconds": 1000, **more}

    with display() as show:
        show(step(100, 0.1))
        show(step(110, 0.11))
        show(step(110, 0.12, valid_loss=2.0))  # It took ten seconds.
    assert capsys.readouterr().err.splitlines()[-1].endswith("valid 2.000  100 tokens/s  14:50 left")
