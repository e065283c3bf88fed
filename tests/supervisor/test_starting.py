"""A run starts on any machine: what fails its check is given up, loudly, unless it was asked for by name."""

import shutil
import subprocess
import sys

import pytest
from support import TINY, needs_compiler, needs_int16, posix_only, read_json

from lmkiln.util import machine

LONG = [*TINY, "--budget", "1h", "--dry-run", "--json"]

PRETEND_MPS = """
    @around("lmkiln.devices.selection:available_devices")
    def _(original):
        return ["mps", "cpu"]

    @around("lmkiln.planning.device_check:Probe.check")
    def _(original, probe, device, setup):
        if device.name == "mps":
            {}
        original(probe, device, setup)
"""
PRETEND_FAST_BUT_WRONG_BF16 = """
    @around("lmkiln.devices.device:Device.matmul_rate")
    def _(original, device, precision):
        return 1e9 if precision == "fp32" else 4e9

    @around("lmkiln.models.kernels.reference:TorchKernels.swiglu")
    def _(original, kernels, x):
        return original(kernels, x) * (1 if x.element_size() == 4 else -1)
"""


@posix_only
@pytest.mark.parametrize(("failure", "told"), [("kill('SIGBUS')", "crashed with SIGBUS"), ("hang()", "stalled")])
def test_a_gpu_that_fails_its_first_step_gives_way_to_the_cpu(kiln, text, failure, told):
    options = [*TINY, "--budget", "2steps", "--out", "run", "--stall-timeout", "5"]
    ran = kiln("train", "causal", text, *options, fault=PRETEND_MPS.format(failure))
    assert told in ran.stderr and '"checking mps"' in ran.stderr
    assert "Falling back to the CPU" in ran.stderr and "To get the GPU back" in ran.stderr
    assert read_json(kiln.folder / "run/plan.json")["setup"]["device"] == "cpu"


def test_wrong_numbers_in_bf16_give_way_to_fp32(kiln, text):
    ran = kiln("train", "causal", text, *LONG, "--device", "cpu", "--no-compile", fault=PRETEND_FAST_BUT_WRONG_BF16)
    assert "WrongNumbers" in ran.stderr and "Falling back to fp32" in ran.stderr
    assert ran.json["plan"]["setup"]["precision"] == "fp32"


def test_a_precision_asked_for_by_name_is_never_swapped(kiln, text):
    options = [*LONG, "--device", "cpu", "--precision", "bf16"]
    ran = kiln("train", "causal", text, *options, status=1, fault=PRETEND_FAST_BUT_WRONG_BF16)
    assert "--precision bf16 failed its check" in ran.stderr and "Falling back" not in ran.stderr


def test_fp16_works_on_the_cpu_without_the_kernels_that_cannot_hold_it(kiln, text):
    options = ["--budget", "20s", "--device", "cpu", "--precision", "fp16"]
    setup = kiln.here("train", "causal", text, *TINY, *options, "--dry-run", "--json").json["plan"]["setup"]
    assert (setup["precision"], setup["compiler"]) == ("fp16", "eager")


@needs_int16
def test_a_run_in_int16_goes_on_in_fp32_where_there_is_no_compiler(kiln, text):
    options = ["train", "causal", text, *TINY, "--device", "cpu", "--out", "run"]
    fault = "around('lmkiln.planning.precision:_int16_repays')(lambda *_: True)"
    kiln(*options, "--budget", "2steps", fault=fault)
    assert read_json(kiln.folder / "run/plan.json")["setup"]["precision"] == "int16"
    ran = kiln("resume", "run", "--budget", "4steps", CXX="/nonexistent")
    assert "goes on in fp32" in ran.stderr and read_json(kiln.folder / "run/summary.json")["steps"] == 4
    asked = [*options[:-1], "other", "--budget", "2steps", "--precision", "int16"]
    assert "int16 can't work here: no C++ compiler" in kiln.refusal(*asked, CXX="/nonexistent")


@needs_compiler
def test_kernels_that_crash_give_way_to_eager_mode(kiln, text):
    fault = "before('lmkiln.models.kernels.fused:FusedKernels.swiglu', lambda: kill('SIGILL'))"
    ran = kiln("train", "causal", text, *LONG, "--device", "cpu", fault=fault)
    assert "SIGILL" in ran.stderr and "Falling back to eager mode" in ran.stderr
    assert ran.json["plan"]["setup"]["compiler"] == "eager"


def test_without_a_compiler_it_trains_eagerly_with_one_notice(kiln, text):
    ran = kiln("train", "causal", text, *LONG, "--device", "cpu", CXX="/nonexistent")
    assert ran.stderr.count("Notice:") == (sys.platform != "darwin")  # A Mac has no remedy to tell of.
    assert ran.json["plan"]["reasons"]["compiler"] == "no C++ compiler was found"
    assert ran.json["plan"]["setup"]["compiler"] == "eager"


def test_a_missing_device_is_refused_and_leaves_no_folder(kiln, text):
    assert "This machine has" in kiln.refusal("train", "causal", text, "--device", "cuda:99", "--out", "run")
    assert not (kiln.folder / "run").exists()


def test_it_needs_no_fork_shared_memory_symlink_or_utf8_locale(kiln):
    fault = """
        def refuse(*arguments, **named):
            raise AssertionError("not on this platform")

        os.fork = os.symlink = refuse
        del signal.SIGUSR1
        before("torch.storage:UntypedStorage.share_memory_", refuse)
        before("torch.multiprocessing:set_sharing_strategy", refuse)
    """
    (kiln.folder / "text.txt").write_bytes("naïve café 東京\n".encode() * 200)
    ran = kiln("train", "causal", "text.txt", *TINY, "--budget", "2steps", fault=fault, LC_ALL="C", PYTHONUTF8="0")
    assert "Trained on" in ran.stdout and "Restarting" not in ran.stderr


def test_it_trains_with_a_tiny_dev_shm(kiln, text):
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=1m none /dev/shm"
    if not shutil.which("unshare") or subprocess.run([*isolated, mount], capture_output=True).returncode:
        pytest.skip("needs mount namespaces")
    command = [sys.executable, "-m", "lmkiln", "train", "causal", text, "--model.width", "128", "--budget", "2steps"]
    subprocess.run([*isolated, f'{mount} && exec "$@"', "sh", *command], cwd=kiln.folder, check=True)
    assert len(list(kiln.folder.glob("runs/*/model/model.safetensors"))) == 1


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000", "job/memory.max": "4096"}),
        (
            "2:cpu,cpuacct:/\n3:memory:/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "4096",
            },
        ),
    ],
)
def test_a_containers_quotas_count(tmp_path, group, files):
    for name, content in {"proc/self/cgroup": group, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content, encoding="ascii")
    assert (machine.usable_cores(tmp_path), machine.container_memory(tmp_path)) == (1, 4096)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no affinity")
def test_affinity_limits_the_threads(kiln):
    code = "import psutil, lmkiln.util.machine as m; p = psutil.Process(); p.cpu_affinity(p.cpu_affinity()[:1]); "
    assert kiln(program=["-c", code + "print(m.thread_count())"], OMP_NUM_THREADS="").stdout == "1\n"


@posix_only
def test_doctor_tries_everything_and_names_a_torch_that_cannot_use_the_gpu(kiln):
    program = kiln.folder / "bin" / "nvidia-smi"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho 'Tesla T4, 535.1'\n", encoding="ascii")
    program.chmod(0o755)
    fault = "around('torch.cuda:is_available')(lambda original: False)"
    path = f"{program.parent}:{kiln.environment['PATH']}"
    report = kiln("doctor", "--json", status=1, fault=fault, PATH=path, CUDA_VISIBLE_DEVICES="0").json
    checks = {check["name"]: check for check in report["checks"]}
    assert [name for name, check in checks.items() if check["status"] == "failed"] == ["devices"]
    assert "Tesla T4" in checks["devices"]["remedy"] and "pytorch.org" in checks["devices"]["remedy"]
    assert checks["cpu"]["tokens_per_second"] > 0 and checks["collective"]["status"] == "ok"
    assert {"compiler", "cores", "memory", "disk", "cache"} <= set(checks) and "torch" in report["versions"]
