"""What rank 0 of eight sends in a step, counted through torch's fake process group."""

import re
from collections import Counter

import pytest
import torch
import torch.distributed as distributed
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from lmkiln.config.loader import build
from lmkiln.config.plan import Setup
from lmkiln.data.batching.blocks import random_batch
from lmkiln.devices.device import Device
from lmkiln.distributed.group import Group
from lmkiln.distributed.ranks import RankInfo
from lmkiln.models.builder import new_model
from lmkiln.models.configs import new_config
from lmkiln.models.forward.decoder import decoder_loss
from lmkiln.planning.planner import Planner
from lmkiln.tasks import AllOptions
from lmkiln.tasks.kinds import DECODER
from lmkiln.training.step import Stepper
from lmkiln.util.events import Reporter


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.elements = Counter()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        name = re.findall("[a-z]+", operation.__name__)[0]
        self.calls.append(name)
        if operation.namespace == "c10d":
            tensor = arguments[0][0] if isinstance(arguments[0], list) else arguments[0]
            self.elements[name, tensor.dtype] += tensor.numel()
        return operation(*arguments, **(named or {}))


def sum_bucket(_, bucket):
    """The fake group's own futures hold no result."""
    distributed.all_reduce(bucket.buffer())
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


@pytest.fixture
def traffic_of(monkeypatch):
    """Of a step of four passes in bf16, with the model's size."""
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    monkeypatch.setattr(Group, "stacked", lambda _, tensor: tensor.expand(8, *tensor.shape))

    def traffic_of(parallel, arch):
        model = {"arch": arch, "layers": 3, "width": 512}
        options = build(AllOptions, {"task": "causal", "budget": "9steps", "model": model, "data.length": 8})
        setup = Setup(precision="bf16", processes=8, parallel=parallel, micro_batch_tokens=8)
        plan = Planner(options, 10**6, 320, lambda shape: shape).plan(setup, None)
        model = new_model(new_config(plan.model, None, {}, DECODER), tuned=False, seed=0, kind=DECODER)
        device = Device("cpu")
        device.sums_during_backward = True
        stepper = Stepper(decoder_loss(model, plan.setup), plan, device, 0, Reporter(), Group(RankInfo(0, 8, 0, 8)))
        if parallel == "ddp":
            stepper._ddp.register_comm_hook(None, sum_bucket)
        for step in (1, 2):  # DDP learns the gradients' order in its first steps.
            stepper.gradients(random_batch(1, 8, 320), step)
        with Traffic() as traffic:
            stepper.gradients(random_batch(4, 8, 320), 3)
        return traffic, sum(parameter.numel() for parameter in model.parameters())

    yield traffic_of
    distributed.destroy_process_group()


def test_ddp_sums_each_gradient_once_and_starts_before_the_backward_pass_ends(traffic_of):
    traffic, parameters = traffic_of("ddp", "qwen3")
    assert traffic.elements["allreduce", torch.float32] == parameters
    assert "mm" in traffic.calls[traffic.calls.index("allreduce") :]


@pytest.mark.parametrize("arch", ["qwen3", "llama"])
def test_fsdp_gathers_in_bf16_and_sums_in_fp32(traffic_of, arch):
    traffic, parameters = traffic_of("fsdp", arch)
    assert traffic.elements.keys() == {("allgather", torch.bfloat16), ("reduce", torch.float32)}
    assert traffic.elements["allgather", torch.bfloat16] <= 4 * 2 * parameters  # For each pass, there and back.
