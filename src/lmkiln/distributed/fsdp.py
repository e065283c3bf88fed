"""FSDP2: each rank holds some rows of every weight, and of all that is kept for it."""

import json
import math
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lmkiln.distributed.group import Group
from lmkiln.models.compilation import layers_of
from lmkiln.models.forward.objective import Objective


def shard(objective: Objective, device: torch.device) -> None:
    """Shards a model. A layer's weights are whole only while it runs, and the rest for the length of a pass."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    assert torch.distributed.group.WORLD
    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, device.type)
    # In bf16, half as many bytes are gathered. In fp16, a stock model's residual stream could overflow.
    gathered = torch.bfloat16 if objective.dtype == torch.bfloat16 else None
    policy = MixedPrecisionPolicy(gathered, reduce_dtype=torch.float32, cast_forward_inputs=False)
    layers: list[Any] = list(layers_of(objective.model))
    for layer in layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy)
        layer.with_whole_weights = _call  # Our own forward passes read a layer's weights without calling it.
        register_fsdp_forward_method(layer, "with_whole_weights")
    fully_shard(objective, mesh=mesh, mp_policy=policy, reshard_after_forward=False)


def _call(function: Callable[..., Any], *inputs: Any) -> Any:
    return function(*inputs)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """Returns the rows that this rank holds, to read or write in place."""
    mine: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return mine


def whole(tensor: Any) -> Tensor:
    """Returns the whole tensor, on the CPU. Every rank must ask for a sharded tensor at the same time."""
    full: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
    return full.cpu()


def rows_like(sharded: Any, tensor: Tensor) -> Tensor:
    """Returns the rows of a whole tensor that this rank holds of a sharded one."""
    mesh = sharded.device_mesh
    each = math.ceil(len(tensor) / mesh.size())
    return tensor[mesh.get_local_rank() * each :][:each]


def own_rows(rows: int, group: Group) -> slice:
    """Returns which of a sharded tensor's rows this rank holds."""
    each = math.ceil(rows / group.size)
    return slice(min(rows, group.rank * each), min(rows, (group.rank + 1) * each))


def joined_rows(stack: Tensor, rows: int, group: Group) -> Tensor:
    """Gathers each rank's rows of a stack of matrices, and returns the whole matrices."""
    missing_rows = math.ceil(rows / group.size) - stack.shape[1]
    padded = nn.functional.pad(stack, (0, 0, 0, missing_rows))
    return group.stacked(padded).transpose(0, 1).flatten(1, 2)[:, :rows]


def write_gathered(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Writes a safetensors file with only one tensor whole at a time. The library's writer needs them all at once."""
    header = {}
    start = 0
    for name, tensor in tensors.items():
        end = start + 4 * tensor.numel()
        header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors.values():
            file.write(whole(tensor).float().contiguous().numpy().data)
