"""Each kind of GPU gets its own precision and advice. The card is pretended, and the checks run on the CPU."""

import os
from types import SimpleNamespace

import pytest
import torch
from support import posix_only

import lmkiln
from lmkiln.config.plan import Setup
from lmkiln.devices import compilers, selection
from lmkiln.devices.device import DTYPES, Device
from lmkiln.distributed.ranks import RankInfo
from lmkiln.models.forward.trial_model import tiny_decoder
from lmkiln.planning.compiler import choose_compiler
from lmkiln.planning.device_check import Probe, WrongNumbers
from lmkiln.planning.precision import choose_precision
from lmkiln.planning.resumed_setup import restore_setup
from lmkiln.planning.setup import start_setup
from lmkiln.tasks import AllOptions
from lmkiln.tasks.kinds import DECODER
from lmkiln.util.errors import InputError, LmkilnError
from lmkiln.util.events import Reporter

TITAN_XP = (6, 1)
V100 = (7, 0)
T4 = (7, 5)
A100 = (8, 0)
H100 = (9, 0)


class Card(Device):
    def __init__(self, name, _local_ranks):
        super().__init__("cpu")
        if name != "cpu":
            self.name = name
            self.is_cpu = False
            self.nominal_flops = 5e13
            self.compile_repays_after_seconds = 120

    def matmul_rate(self, precision):
        assert not self.name.startswith("cuda"), "A card's precision rests on no timing."
        return 1e9


def pretend_system(monkeypatch, platform, triton, compiler="g++"):
    monkeypatch.setattr(compilers, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(compilers, "find_spec", lambda _: triton or None)
    monkeypatch.setattr(compilers.machine, "find_compiler", lambda: compiler)


@pytest.fixture
def choose(monkeypatch):
    """Gives the setup and the notices of a new run, or of a resumed one."""
    monkeypatch.setattr("lmkiln.planning.setup.Device", Card)
    monkeypatch.setattr(selection, "available_devices", lambda: ["cuda:0", "cpu"])
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
    monkeypatch.setattr(torch.version, "hip", None)
    for name in ("SLURM_JOB_ID", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    pretend_system(monkeypatch, "linux", triton=True)
    threads = torch.get_num_threads()

    def choose(capability, recorded=None, avoid=(), seconds=10, **options):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: capability)
        events = []
        options = AllOptions(budget=f"{seconds}s", **options)
        recorded = recorded and Setup.model_validate_json(recorded.model_dump_json())
        draft = start_setup(options, avoid, Reporter(events.append), tiny_decoder(DECODER), RankInfo(), recorded)
        if recorded:
            restore_setup(draft, recorded)
        else:
            choose_precision(draft, seconds)
            choose_compiler(draft, seconds, has_kernels=True, fixed_shapes=False)
        return draft.setup, " ".join(event["text"] for event in events if event["kind"] == "notice")

    yield choose
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("card", "precision"), [(TITAN_XP, "fp32"), (V100, "fp16"), (T4, "fp16"), (A100, "bf16"), (H100, "bf16")]
)
def test_a_cards_precision_follows_from_its_capability_and_holds_on_resuming(choose, card, precision):
    setup, _ = choose(card)
    assert setup.precision == precision
    assert choose(card, setup) == (setup, "")


def test_a_run_that_moves_gets_each_cards_precision(choose):
    setup, _ = choose(H100)
    for card, precision in [(T4, "fp16"), (TITAN_XP, "fp32"), (A100, "bf16")]:
        setup, notices = choose(card, setup)
        assert setup.precision == precision and f"goes on in {precision}" in notices


def test_a_precision_that_was_given_holds_on_any_card(choose):
    setup, _ = choose(T4, precision="fp16")
    assert choose(H100, setup, precision="fp16")[0].precision == "fp16"


def test_a_run_from_before_fp16_goes_on_as_it_was(choose):
    assert choose(T4, Setup(device="cuda:0", precision="fp32"))[0].precision == "fp32"
    assert choose(T4, Setup(device="cuda:0", precision="bf16"))[0].precision == "fp16"


def test_varying_shapes_are_compiled_on_a_gpu(choose):
    assert choose(H100, seconds=600)[0].compiler == "torch.compile"


@pytest.mark.parametrize(("flops", "compiler"), [(5e13, "eager"), (1e7, "torch.compile")])
def test_a_run_that_its_data_ends_early_is_not_compiled(flops, compiler, text, monkeypatch, tmp_path):
    class SlowOrFast(Card):
        def __init__(self, _name, local_ranks):
            super().__init__("cpu", local_ranks)
            self.is_cpu = False
            self.nominal_flops = flops
            self.compile_repays_after_seconds = 120
            self.memory = lambda: 2**33
            self.memory_in_use = lambda: 0
            self.seed = torch.manual_seed
            self.release_memory = lambda: None

    monkeypatch.setattr("lmkiln.planning.setup.Device", SlowOrFast)
    pretend_system(monkeypatch, "linux", triton=True)
    result = lmkiln.train("causal", text, budget="10min", dry_run=True, launcher="inline", out=tmp_path / "run")
    assert result["plan"]["setup"]["compiler"] == compiler


def test_a_run_that_gave_up_its_precision_or_its_gpu_gets_them_back(choose):
    for choice, slow in [("precision", ("cuda:0", "fp32")), ("device", ("cpu", "fp32"))]:
        setup, _ = choose(H100, avoid=[choice])
        assert (setup.device, setup.precision) == slow
        assert choose(H100, setup, avoid=[choice])[0] == setup
        mended, _ = choose(H100, setup)
        assert (mended.device, mended.precision) == ("cuda:0", "bf16")


def test_a_run_that_gave_up_compiling_gets_it_back(choose):
    setup, _ = choose(H100, avoid=["compiler"], seconds=600)
    assert (setup.compiler, choose(H100, setup, seconds=600)[0].compiler) == ("eager", "torch.compile")


@pytest.mark.parametrize(("devices", "variable"), [(["cuda:0", "cuda:1"], "OTHER"), (["cuda:0"], "SLURM_JOB_ID")])
def test_a_cluster_or_several_gpus_never_drop_to_the_cpu(choose, monkeypatch, devices, variable):
    monkeypatch.setattr(selection, "available_devices", lambda: [*devices, "cpu"])
    monkeypatch.setenv(variable, "1")
    with pytest.raises(LmkilnError, match="the run stops"):
        choose(H100, avoid=["device"])


@posix_only
@pytest.mark.parametrize(
    ("nvidia_smi", "variables", "began_on", "stops"),
    [
        ("echo 'Tesla T4, 535.1'", {"SLURM_JOB_ID": "1"}, None, True),
        ("echo 'Tesla T4, 535.1'; echo 'Tesla T4, 535.1'", {}, None, True),
        ("exit 18", {"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "0"}, None, True),
        ("exit 18", {"SLURM_JOB_ID": "1"}, "cuda:0", True),
        ("echo 'Tesla T4, 535.1'", {}, None, False),
        ("echo 'Tesla T4, 535.1'", {"SLURM_JOB_ID": "1", "CUDA_VISIBLE_DEVICES": "NoDevFiles"}, None, False),
        ("exit 6", {"SLURM_JOB_ID": "1"}, None, False),
    ],
)
def test_a_job_with_gpus_stops_where_cuda_cannot_start(
    choose, monkeypatch, tmp_path, nvidia_smi, variables, began_on, stops
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n", encoding="ascii")
    (tmp_path / "nvidia-smi").chmod(0o755)
    for name, value in {"PATH": f"{tmp_path}:{os.environ['PATH']}", **variables}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(selection, "available_devices", lambda: ["cpu"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    recorded = began_on and Setup(device=began_on)
    if stops:
        with pytest.raises(LmkilnError, match="the run stops"):
            choose(None, recorded)
    assert choose(None, recorded, device="cpu" if stops else "auto")[0].device == "cpu"


def test_a_card_too_old_for_triton_is_not_compiled(choose):
    setup, notices = choose(TITAN_XP, seconds=600)
    assert (setup.compiler, notices) == ("eager", "")
    with pytest.raises(InputError, match=r"too old for Triton.*Leave it out"):
        choose(TITAN_XP, compile=True)


@pytest.mark.parametrize(
    ("platform", "device", "told"),
    [
        ("darwin", "mps", None),
        ("darwin", "cpu", None),
        ("win32", "cuda:0", "triton-windows"),
        ("win32", "cpu", "WSL 2"),
        ("linux", "cuda:0", "Reinstall torch"),
        ("linux", "cpu", "Install g++"),
    ],
)
def test_advice_on_compiling_fits_the_system(choose, monkeypatch, platform, device, told):
    pretend_system(monkeypatch, platform, triton=False, compiler=None)
    monkeypatch.setattr(selection, "available_devices", lambda: [device])
    setup, notices = choose(H100, seconds=600, precision="fp32")
    assert setup.compiler == "eager" and (told in notices if told else not notices)
    assert ("g++" in notices) == (told == "Install g++")


@pytest.mark.parametrize(
    ("card", "built", "told"),
    [
        (V100, "sm_75 sm_80 sm_90a sm_120 compute_120", "older CUDA"),
        (TITAN_XP, "sm_50 sm_60 sm_70 sm_90", None),
        ((8, 9), "sm_75 sm_86 sm_90", None),
        ((12, 0), "sm_50 sm_90", "newer CUDA"),
        ((12, 0), "sm_90 compute_90", None),
    ],
)
def test_a_card_that_torch_has_no_code_for_is_told_which_build_has(choose, monkeypatch, card, built, told):
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    _, notices = choose(card)
    assert told in notices if told else not notices


def test_only_a_tpu_may_multiply_fp32_as_coarsely_as_bf16(monkeypatch):
    probe = Probe(tiny_decoder(DECODER))
    device = Device("cpu")
    monkeypatch.setitem(DTYPES, "fp32", torch.bfloat16)
    with pytest.raises(WrongNumbers):
        probe.check(device, Setup())
    device.traces = True
    device.has_native_bf16 = lambda: True
    probe.check(device, Setup())
