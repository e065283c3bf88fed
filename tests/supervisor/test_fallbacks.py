"""Running out of memory is blamed on nothing else, and what a run gave up it can get back."""

import pytest
from support import TINY, TINY_OPTIONS, metrics, needs_compiler, posix_only, read_json, train_here

import lmkiln
from lmkiln.devices.device import Device
from lmkiln.runs.folder import RunFolder
from lmkiln.supervisor.out_of_memory import Shrinker
from lmkiln.supervisor.outcome import Outcome
from lmkiln.training.step import Stepper


def setup_of(run):
    return read_json(run / "plan.json")["setup"]


def test_sharded_ranks_restart_with_smaller_parts_before_and_after_there_is_a_plan(kiln, text):
    """fp16 is an automatic choice here, as on a T4, and so could take the blame."""
    fault = """
        around("lmkiln.devices.selection:precision_of_card")(lambda original, device: "fp16")

        def run_out_once(name):
            import torch

            if rank() == 1 and first_time(name):
                torch.empty(2**60, dtype=torch.uint8)

        before("lmkiln.training.optimizer:Optimizer.step", lambda: run_out_once("dry step"))
        at_step([1], lambda _: run_out_once("training"))
    """
    options = [*TINY, "--batch-tokens", "256", "--budget", "2steps", "--device", "cpu", "--out", "run"]
    told = kiln("train", "causal", text, *options, "--processes", "2", "--parallel", "fsdp", fault=fault).stderr
    assert told.count("Rank 1 ran out of memory") == 2 and "Falling back" not in told
    setup = setup_of(kiln.folder / "run")
    assert (setup["precision"], setup["micro_batch_tokens"], setup["recompute_activations"]) == ("fp16", 32, False)
    assert [(row["step"], row.get("skipped")) for row in metrics(kiln.folder / "run")] == [(1, None), (2, None)]


@posix_only
@pytest.mark.parametrize(
    ("phase", "trying", "action", "told"),
    [
        ("checking bf16", "precision", "abort", "Close other programs"),
        ("building the model", "device", "raise", "Smaller parts did not help"),
        ("compiling", "compiler", "raise", "Falling back to eager mode"),
    ],
)
def test_only_a_compiler_is_blamed_for_a_lack_of_memory(kiln, text, phase, trying, action, told):
    fault = f"""
        @around("lmkiln.training.jobs:run")
        def _(original, job, reporter, should_stop):
            if {trying!r} in job["avoid"]:
                raise sys.modules["lmkiln.util.errors"].LmkilnError("It did without.")
            reporter.phase({phase!r}, trying={trying!r})
            if {action!r} == "abort":
                os.write(2, b"terminate called after throwing an instance of 'std::bad_alloc'")
                os.abort()
            raise MemoryError
    """
    stderr = kiln("train", "causal", text, "--out", "run", status=1, fault=fault).stderr
    assert "of memory" in stderr and told in stderr
    assert ("It did without" in stderr) == (trying == "compiler")


def test_retries_that_did_not_help_are_not_kept(copied_run, monkeypatch):
    def gradients(*_):
        raise MemoryError

    before = setup_of(copied_run)
    monkeypatch.setattr(Stepper, "_gradients", gradients)
    with pytest.raises(lmkiln.LmkilnError, match="even for one row"):
        lmkiln.resume(copied_run, budget="50steps", launcher="inline")
    assert setup_of(copied_run) == before


def test_a_run_that_moves_to_another_kind_of_device_is_fitted_to_it(copied_run):
    run = RunFolder(copied_run)
    plan = run.plan()
    plan.setup.device = "mps"
    plan.setup.micro_batch_tokens = 32
    plan.setup.recompute_activations = True
    run.write_plan(plan)
    lmkiln.resume(copied_run, budget="41steps", device="cpu", launcher="inline")
    setup = setup_of(copied_run)
    assert (setup["device"], setup["micro_batch_tokens"], setup["recompute_activations"]) == ("cpu", 128, False)


def test_parts_that_did_not_help_are_not_kept(copied_run):
    before = setup_of(copied_run)
    shrinker = Shrinker(RunFolder(copied_run))
    changes = []
    with pytest.raises(lmkiln.LmkilnError, match="Smaller parts did not help"):
        for _ in range(10):
            changes.append(shrinker.shrink(Outcome("crash", phase="training", short_of_memory=True)))
    assert changes == [
        "in micro-batches of 64 tokens",
        "in micro-batches of 32 tokens",
        "with activation checkpointing",
    ]
    assert setup_of(copied_run) == before


@needs_compiler
def test_a_fast_path_that_was_out_of_reach_is_tried_again(tmp_path, text, monkeypatch):
    """A resume on the same machine changes nothing, and one on a mended machine gets the kernels."""
    monkeypatch.setattr("lmkiln.planning.compiler.KERNELS_REPAY_AFTER_SECONDS", 0)
    monkeypatch.setattr(Device, "gains_from_int16", lambda _: False)
    with monkeypatch.context() as broken:
        broken.setenv("CXX", "/nonexistent")
        run = train_here("causal", text, **TINY_OPTIONS, device="cpu", budget="2steps", out=tmp_path / "run")
        before = setup_of(run)
        lmkiln.resume(run, budget="3steps", launcher="inline")
        assert setup_of(run) == before and before["compiler"] == "eager"
    lmkiln.resume(run, budget="4steps", launcher="inline")
    assert (setup_of(run)["compiler"], setup_of(run)["provisional"]) == ("kernels", [])


def test_resume_takes_a_precision_and_a_device(kiln, text):
    options = {**TINY_OPTIONS, "device": "cpu", "out": kiln.folder / "run"}
    run = train_here("causal", text, **options, budget="2steps", precision="bf16")
    resume = ["resume", "run", "--budget"]
    assert "was in bf16 and goes on in fp16" in kiln.here(*resume, "3steps", "--precision", "fp16").stderr
    assert "This machine has" in kiln.here(*resume, "4steps", "--device", "cuda:99", status=2).stderr
    kiln.here(*resume, "4steps")
    assert setup_of(run)["precision"] == "fp16"
    lmkiln.resume(run, budget="5steps", precision="auto", device="cpu", launcher="inline")
    assert setup_of(run)["precision"] == "fp32" and len(metrics(run)) == 5
