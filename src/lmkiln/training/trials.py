"""The doctor's trials. Each runs in a worker of its own, so that a crash or a hang is a finding."""

import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Shape
from lmkiln.devices.selection import available_devices, unsupported_gpu_problem, unused_gpu_problem
from lmkiln.distributed.ranks import RankInfo
from lmkiln.util import machine
from lmkiln.util.errors import LmkilnError
from lmkiln.util.events import Reporter


def run(job: dict[str, Any], reporter: Reporter) -> dict[str, Any]:
    """Runs the trial that the job names, and returns its findings."""
    if job["kind"] == "devices":
        reporter.phase("listing devices")
        names = available_devices()
        problems = [unused_gpu_problem(), *map(unsupported_gpu_problem, names)]
        return {"devices": names, "cuda": torch.version.cuda, "problems": list(filter(None, problems))}
    if job["kind"] == "step":
        return _step(job["device"], reporter)
    return _collective(job, reporter)


def _step(name: str, reporter: Reporter) -> dict[str, Any]:
    """Sets a device up as a run of a minute would, and times a small decoder's passes on it."""
    from lmkiln.data.batching.blocks import random_batch
    from lmkiln.models.builder import new_model
    from lmkiln.models.configs import new_config
    from lmkiln.models.forward.decoder import decoder_loss
    from lmkiln.models.forward.trial_model import tiny_decoder
    from lmkiln.planning.compiler import choose_compiler
    from lmkiln.planning.device_check import loss_and_gradients
    from lmkiln.planning.precision import choose_precision
    from lmkiln.planning.setup import start_setup
    from lmkiln.tasks import DEFAULT_TASK, TASKS

    machine.keep_freed_memory()
    kind = TASKS[DEFAULT_TASK].kind
    shape = Shape(arch="qwen3", layers=2, width=128, heads=2, mlp=320, context=256, vocab_size=2048, parameters=0)
    model = new_model(new_config(shape, None, {}, kind), tuned=True, seed=0, kind=kind)
    draft = start_setup(TrainOptions(device=name), (), reporter, tiny_decoder(kind), RankInfo())
    choose_precision(draft, seconds=60)
    choose_compiler(draft, seconds=60, has_kernels=True)
    device = draft.device
    setup = draft.setup
    reporter.phase("timing a step")
    objective = decoder_loss(model.to(device.torch), setup)
    batch = random_batch(8 if device.is_cpu else 128, shape.context, shape.vocab_size)
    times = []
    for _ in range(4):
        started = time.perf_counter()
        loss_and_gradients(objective, batch)
        times.append(time.perf_counter() - started)
        reporter.progress()
    return {
        "hardware": device.describe(),
        "precision": setup.precision,
        "compiler": setup.compiler,
        "compiler_reason": draft.reasons["compiler"],
        "memory": device.memory(),
        "tokens_per_second": round(batch.targets / min(times)),
    }


def _collective(job: dict[str, Any], reporter: Reporter) -> dict[str, Any]:
    """Checks a sum across two processes. They meet through a file, so no port is fixed."""
    rank = job["rank"]
    on_gpus = torch.cuda.device_count() > 1 and distributed.is_nccl_available()
    backend = "nccl" if on_gpus else "gloo"
    reporter.phase("meeting the other process")
    meeting = Path(job["meeting"]).as_uri()
    distributed.init_process_group(backend, meeting, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    reporter.phase("adding across processes")
    values = torch.full((2**16,), rank + 1.0, device=f"cuda:{rank}" if on_gpus else "cpu")
    distributed.all_reduce(values)
    if not bool((values == 3).all()):
        raise LmkilnError(f"Over {backend}, 1 + 2 came to {values[0].item()}.")
    distributed.barrier()
    return {"backend": backend}
