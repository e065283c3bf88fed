import pytest
from support import TINY_OPTIONS, metrics, train_here, write_lines

import lmkiln


def test_tensorboard_and_wandb_get_every_step_across_a_resume(tmp_path, text, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    run = train_here(
        "causal", text, **TINY_OPTIONS, budget="5steps", track=["tensorboard", "wandb"], out=tmp_path / "run"
    )
    lmkiln.resume(run, budget="8steps", launcher="inline")
    events = EventAccumulator(str(run / "tensorboard"), {"tensors": 0}).Reload().Tensors("loss")
    assert [event.step for event in events] == list(range(1, 9))
    assert [float(make_ndarray(x.tensor_proto)) for x in events] == pytest.approx([row["loss"] for row in metrics(run)])
    logs = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1 and all(b"valid_loss" in log.read_bytes() for log in logs)


@pytest.mark.parametrize("code", ["raise RuntimeError('no service')", "import time; time.sleep(600)"])
def test_a_tracker_that_fails_or_hangs_never_stops_training(tmp_path, text, monkeypatch, capsys, code):
    write_lines(tmp_path / "broken/wandb.py", [code])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"))
    monkeypatch.setattr("lmkiln.supervisor.trackers._SECONDS_TO_FINISH", 2)
    run = train_here("causal", text, **TINY_OPTIONS, budget="3steps", track="wandb", out=tmp_path / "run")
    assert len(metrics(run)) == 3 and "Tracking with wandb has failed" in capsys.readouterr().err
