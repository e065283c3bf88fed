"""What needs no cluster. benchmarks/slurm_cluster.py runs a real one."""

import pytest
from support import posix_only

import lmkiln

pytestmark = posix_only


def test_the_batch_script_is_shown_without_submitting(kiln, text):
    wanted = [
        "--slurm.partition",
        "gpu",
        "--slurm.nodes",
        "2",
        "--slurm.gpus",
        "4",
        "--slurm.time",
        "1:30:00",
        "--slurm.constraint",
        "a100|h100",
    ]
    script = kiln("train", "causal", text, "--launcher", "slurm", *wanted, "--out", "my run", "--dry-run").stdout
    for line in (
        "--partition=gpu",
        "--nodes=2",
        "--gpus-per-node=4",
        "--ntasks-per-node=4",
        "--time=90",
        "--requeue",
        "--constraint='a100|h100'",
    ):
        assert f"#SBATCH {line}\n" in script
    assert not list(kiln.folder.iterdir())


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"valid": "absent.txt"}, "absent.txt"),
        ({"slurm": {"partition": "a\n#SBATCH --x"}}, "one word"),
        ({"slurm": {"time": "90"}}, "no unit"),
        ({"launcher": "local", "slurm": {"nodes": 2}}, "need --launcher slurm"),
        ({}, "needs sbatch"),
    ],
)
def test_mistakes_are_found_before_submitting(tmp_path, text, monkeypatch, options, told):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lmkiln.InputError, match=told):
        lmkiln.train("causal", text, **{"launcher": "slurm"} | options)
    assert not list(tmp_path.iterdir())
