"""Real gloo ranks: their number changes nothing, and no failure of one leaves another waiting."""

import json
import socket

import pytest
from safetensors.torch import load_file
from support import (
    ROOT,
    TINY,
    TINY_OPTIONS,
    assert_close_runs,
    metrics,
    posix_only,
    read_json,
    reviews,
    sentences,
    train_here,
    write_lines,
    write_pairs,
)

import lmkiln
from lmkiln.distributed.ranks import RankInfo, launched_rank_info

pytestmark = posix_only
PLAIN = [
    *TINY,
    "--model.dropout",
    "0",
    "--budget",
    "24steps",
    "--checkpoint-every",
    "4steps",
    "--evaluate-every",
    "8steps",
    "--device",
    "cpu",
]
NO_GROUP = "before('torch.distributed:init_process_group', lambda: 1 / 0)"


@pytest.fixture(scope="session")
def alone(made_once, text):
    return (
        made_once("alone", lambda kiln: kiln("train", "causal", text, *PLAIN, "--out", "run", fault=NO_GROUP)) / "run"
    )


def start_ranks(kiln, ranks, *command, size=2, **options):
    """As torchrun would."""
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}
    return [kiln.start(*command, RANK=rank, LOCAL_RANK=rank, **shared, **options) for rank in ranks]


def test_a_run_moves_between_numbers_of_ranks_and_kinds_of_parallelism(kiln, text, alone):
    stop = "at_step([{}], lambda _: rank() == {} and kill('SIGTERM'))"
    first = kiln(
        "train", "causal", text, *PLAIN, "--out", "run", "--processes", "2", status=143, fault=stop.format(7, 1)
    )
    assert "checkpoint at step 7." in first.stderr and "Rank 1 is waiting for rank 0 to prepare" in first.stderr
    second = kiln("resume", "run", "--processes", "3", "--parallel", "fsdp", status=143, fault=stop.format(17, 2))
    assert "checkpoint at step 17." in second.stderr
    assert (
        read_json(kiln.folder / "run/plan.json")["setup"] | {"processes": 3, "parallel": "fsdp"}
        == read_json(kiln.folder / "run/plan.json")["setup"]
    )
    saved = load_file(kiln.folder / "run/checkpoints/step-00000017/model.safetensors")
    assert all(saved[name].equal(x) for name, x in load_file(kiln.folder / "run/model/model.safetensors").items())
    lmkiln.resume(kiln.folder / "run", launcher="inline")
    assert_close_runs(kiln.folder / "run", alone)
    assert list(lmkiln.batches(kiln.folder / "run")) == list(lmkiln.batches(alone))


def options_for(task, folder, text):
    pairs = write_pairs(folder, "train", 101)
    shape = {"model.layers": 1, "model.width": 32, "batch_tokens": 128}
    sides = {"source": str(pairs["en"]), "target": str(pairs["de"])}
    chats = [json.dumps({"prompt": line, "response": line[::-1]}) for line in sentences(101)]
    files = [write_lines(folder / "few.txt", sentences(3)), write_lines(folder / "many.txt", sentences(300, 1))]
    data = {
        "causal": {
            "data.sources": list(map(str, files)),
            "data.stream": True,
            "data.length": 32,
            "data.documents": "line",
        },
        "masked": {"data.sources": [str(text)], "data.length": 32},
        "classify": {
            "data.sources": [str(write_lines(folder / "a.csv", reviews(101)))],
            "valid": [str(write_lines(folder / "b.csv", reviews(7, 50)))],
        },
        "chat": {"data.sources": [str(write_lines(folder / "chats.jsonl", chats))], "data.length": 64},
        "denoise": {"data.sources": [str(pairs["en"])], "model.arch": "t5"},
        "seq2seq": sides,
        "simplify": sides | {"language": "en", "control.parser": "none"},
    }
    return shape | data[task] | {"task": task, "model.dropout": 0, "budget": "6steps", "device": "cpu"}


@pytest.mark.parametrize(
    ("task", "parallel"),
    [
        ("causal", "ddp"),
        ("masked", "fsdp"),
        ("classify", "fsdp"),
        ("chat", "ddp"),
        ("denoise", "ddp"),
        ("seq2seq", "fsdp"),
        ("simplify", "ddp"),
    ],
)
def test_two_ranks_train_as_one_does(kiln, text, task, parallel):
    options = options_for(task, kiln.folder, text)
    two = lmkiln.train(**options, processes=2, parallel=parallel, out=kiln.folder / "two")
    one = train_here(options.pop("task"), **options, out=kiln.folder / "one")
    assert_close_runs(kiln.folder / "two", one)
    assert (
        not (kiln.folder / "two/notices.jsonl").exists()
        or b"Restarting" not in (kiln.folder / "two/notices.jsonl").read_bytes()
    )
    if task == "classify":  # Two ranks can't share seven examples evenly.
        assert two["valid_examples"] == 7
    saved, wanted = (load_file(run / "model/model.safetensors") for run in (kiln.folder / "two", one))
    assert {name: x.shape for name, x in saved.items()} == {name: x.shape for name, x in wanted.items()}
    assert read_json(kiln.folder / "two/model/config.json") == read_json(one / "model/config.json")


@pytest.mark.parametrize("task", ["masked", "classify"])
def test_ranks_that_sum_during_the_backward_pass_as_gpus_do_train_as_one_does(kiln, text, task):
    fault = """
        @around("lmkiln.devices.device:Device.__init__")
        def _(original, device, *arguments):
            original(device, *arguments)
            device.sums_during_backward = device.wants_few_shapes = True

        before("lmkiln.distributed.group:Group.sum_gradients", lambda: 1 / 0)
    """
    options = options_for(task, kiln.folder, text) | {"micro_batch_tokens": 32}
    one = train_here(options.pop("task"), **options, out=kiln.folder / "one")
    kiln("train", "--config", one / "run.toml", "--launcher", "local", "--processes", "2", "--out", "two", fault=fault)
    assert_close_runs(kiln.folder / "two", one)


def test_all_ranks_retry_skip_and_restart_together(kiln, text, alone):
    fault = """
        @around("lmkiln.training.step:Stepper._gradients")
        def _(original, stepper, batch, step):
            if rank() == 1 and step == 3 and first_time("memory"):
                raise MemoryError
            if rank() == 1 and step == 10 and first_time("killed"):
                kill()
            return original(stepper, batch, step) * (float("nan") if (rank(), step) == (1, 24) else 1)

        before("lmkiln.data.tokenizers.factory:train_tokenizer", lambda: first_time("prepared") or 1 / 0)
    """
    kiln.use_own_cache()
    told = kiln("train", "causal", text, *PLAIN, "--out", "run", "--processes", "2", fault=fault).stderr
    assert "Out of memory. Trying the same batch again in micro-batches of 32" in told
    assert 'Rank 1 was killed by SIGKILL in the phase "training"' in told and told.count("Restarting") == 1
    rows = metrics(kiln.folder / "run")
    wanted = metrics(alone)
    assert [row["loss"] for row in rows[:-1]] == pytest.approx([row["loss"] for row in wanted[:-1]], abs=2e-3)
    assert rows[-1]["skipped"] == "non-finite" and len(rows) == 24


def test_torchrun_with_a_time_budget_slow_preparation_and_no_out(kiln, text):
    fault = """
        def work():
            end = time.monotonic() + 7
            while time.monotonic() < end:
                pass

        before("lmkiln.data.tokenizers.factory:train_tokenizer", work)
    """
    kiln.use_own_cache()
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "-m",
        "lmkiln",
    ]
    ran = kiln(
        "train", "causal", text, "--budget", "4s", "--stall-timeout", "5", "--json", program=torchrun, fault=fault
    )
    assert abs(ran.json["train_seconds"] - 4) < 3 and "Rank 1 is waiting" in ran.stderr
    (run,) = (kiln.folder / "runs").iterdir()
    assert read_json(run / "plan.json")["setup"]["processes"] == 2


@pytest.mark.parametrize("present", [0, 1])
def test_a_rank_that_never_arrives_is_named(kiln, text, present):
    (running,) = start_ranks(kiln, [present], "train", "causal", text, *PLAIN, "--out", "run", "--stall-timeout", "2")
    assert ["Rank 1 of 2 never arrived", "rank 0 never arrived"][present] in running.finish(1).stderr


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("at_step([6], lambda _: rank() and kill('SIGSTOP'))", 'Rank 1 stalled in the phase "training"'),
        ("at_step([6], lambda _: rank() and signal_supervisor('SIGKILL'))", "Rank 1 gave no sign of life"),
        ("around('torch.distributed:all_reduce')(lambda original, values: None)", "came out wrong on rank 0, 1"),
    ],
)
def test_every_node_exits_with_the_cause_and_none_restarts(kiln, text, fault, told):
    command = ["train", "causal", text, *PLAIN, "--out", "run", "--stall-timeout", "5"]
    leader, other = start_ranks(kiln, [0, 1], *command, fault=fault)
    outputs = [leader.finish(1).stderr, *([] if "supervisor" in fault else [other.finish(1).stderr])]
    assert all(told in output and "Restarting" not in output for output in outputs)


def test_every_gpu_gets_a_rank_by_default_and_a_large_model_is_sharded(kiln, text):
    fault = """
        around("lmkiln.devices.selection:gpu_count")(lambda original: 2)
        around("lmkiln.devices.device:Device.memory")(lambda original, device: 33_000_000)
    """
    shape = ["--model.layers", "8", "--model.width", "128", "--data.length", "16", "--batch-tokens", "32"]
    plan = kiln("train", "causal", text, *shape, "--budget", "2steps", "--dry-run", "--json", fault=fault).json["plan"]
    assert (plan["setup"]["processes"], plan["setup"]["parallel"]) == (2, "fsdp")


def test_a_rank_is_taken_from_srun_but_not_from_a_batch_script():
    step = {
        "SLURM_STEP_NUM_TASKS": "7",
        "SLURM_STEP_TASKS_PER_NODE": "2(x2),3",
        "SLURM_NODEID": "2",
        "SLURM_PROCID": "5",
        "SLURM_LOCALID": "1",
    }
    assert launched_rank_info(step) == RankInfo(5, 7, 1, 3, socket.gethostname())
    assert launched_rank_info({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) is None
    with pytest.raises(lmkiln.InputError, match="no rank 2 of 2"):
        launched_rank_info({"RANK": "2", "WORLD_SIZE": "2"})


def test_the_example_task_runs_on_two_ranks_and_across_a_kill(kiln, text):
    task = f"{ROOT / 'examples/fill_in_the_middle.py'}:FillInTheMiddle"
    fault = "at_step([10], lambda _: rank() and first_time() and kill())"
    ran = kiln("train", task, text, *PLAIN, "--out", "run", "--processes", "2", "--json", fault=fault)
    assert "Resuming from step 8" in ran.stderr and ran.json["sample"].startswith("The cat[")
    options = {"model.dropout": 0, "budget": "24steps", "evaluate_every": "8steps", "device": "cpu"}
    assert_close_runs(kiln.folder / "run", train_here(task, text, **TINY_OPTIONS, **options, out=kiln.folder / "one"))
