"""What the ranks of a run tell each other. One process alone has no process group, and tells itself."""

import json
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as distributed
from torch import Tensor

from lmkiln.distributed.ranks import RankInfo
from lmkiln.util.errors import LmkilnError
from lmkiln.util.events import Reporter

T = TypeVar("T")
_NO_DEADLINE = timedelta(days=7)  # The supervisors keep the deadline: they can say who is late.
_BUCKET_ELEMENTS = 2**25  # Bounds the memory of the gradients' flat copy.
_STORE: dict[str, Any] = {"use_libuv": sys.platform != "win32"}  # torch for Windows is built without it.


class Group:
    """The ranks of a run. Its methods are collectives: every rank must call them, in the same order."""

    def __init__(self, rank_info: RankInfo | None = None) -> None:
        self.rank_info = rank_info or RankInfo()
        self.rank = self.rank_info.rank
        self.size = self.rank_info.size
        self.is_leader = self.rank == 0
        self.store: Any = None  # Once the ranks have met.

    def join(self, device: torch.device, reporter: Reporter) -> None:
        """Starts the process group, and checks a sum across it."""
        if self.size == 1:
            return
        reporter.phase("meeting the other ranks")
        self.store = _meet(self.rank_info)
        store = distributed.PrefixStore("group", self.store)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
        distributed.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=_NO_DEADLINE)
        reporter.phase("checking the ranks' links")
        values = torch.full((2**16,), self.rank + 1.0, device=device)
        distributed.all_reduce(values)
        is_right_here = bool((values == sum(range(self.size + 1))).all())
        wrong = [rank for rank, is_right in enumerate(self.gather(is_right_here)) if not is_right]
        if wrong:
            raise LmkilnError(
                f"A sum across the ranks came out wrong on rank {', '.join(map(str, wrong))}, so training would too.\n"
                "Between GPUs, the usual cause is broken peer-to-peer copying: set NCCL_P2P_DISABLE=1."
            )

    def stacked(self, tensor: Tensor) -> Tensor:
        """Returns every rank's tensor of this shape, along a new first dimension."""
        if self.size == 1:
            return tensor[None]
        whole = tensor.new_empty((self.size, *tensor.shape))
        distributed.all_gather(list(whole.unbind()), tensor.contiguous())
        return whole

    def concatenated(self, rows: Tensor | None, device: torch.device) -> tuple[Tensor, slice]:
        """Returns every rank's rows in turn, in fp32, and where this rank's are. A rank with no rows gives None."""
        shapes = self.gather([0] if rows is None else list(rows.shape))
        counts = [shape[0] for shape in shapes]
        padded = torch.zeros(max(shapes), device=device)
        if rows is not None:
            padded[: len(rows)] = rows
        whole = torch.cat([each[:count] for each, count in zip(self.stacked(padded), counts, strict=True)])
        return whole, slice(sum(counts[: self.rank]), sum(counts[: self.rank + 1]))

    def numbers(self, values: Sequence[float]) -> np.ndarray:
        """Returns every rank's values, as an array with a row for each rank."""
        array = np.array(values, np.float64)
        return array[None] if self.size == 1 else self.stacked(torch.from_numpy(array)).numpy()

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value. It must be a plain one, because it travels as JSON."""
        if self.size == 1:
            return [value]
        content = json.dumps(value).encode()
        longest = int(self.numbers([len(content)]).max())
        rows = self.stacked(torch.frombuffer(bytearray(content.ljust(longest)), dtype=torch.uint8))
        return [json.loads(row.tobytes()) for row in rows.numpy()]

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value."""
        return self.gather(value)[0]

    def barrier(self) -> None:
        self.numbers([0])

    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Overwrites each tensor with rank 0's."""
        if self.size == 1:
            return
        for tensor in tensors:
            distributed.broadcast(tensor.detach(), 0)

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Sums gradients after the backward pass, so that a rank that runs out of memory strands no other.

        GPUs use DDP instead.
        """
        bucket = []
        elements = 0
        for parameter in parameters:
            bucket.append(parameter)
            elements += parameter.numel()
            if elements >= _BUCKET_ELEMENTS or parameter is parameters[-1]:
                flat = torch.cat([(torch.zeros_like(x) if x.grad is None else x.grad).flatten() for x in bucket])
                distributed.all_reduce(flat)
                for each, part in zip(bucket, flat.split([x.numel() for x in bucket]), strict=True):
                    each.grad = part.view_as(each)
                bucket = []
                elements = 0

    def share(self, work: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
        """Returns `work(stack)`, with each rank doing a part of the stack."""
        if self.size == 1:
            return work(stack)
        each = math.ceil(len(stack) / self.size)
        mine = stack[self.rank * each : (self.rank + 1) * each]
        done = stack.new_zeros((each, *stack.shape[1:]))
        if len(mine):
            done[: len(mine)] = work(mine)
        return self.stacked(done).flatten(0, 1)[: len(stack)]


def _meet(rank_info: RankInfo) -> Any:
    """Returns a store that all ranks share. Rank 0 listens on a port that the system picks, and posts it."""
    if rank_info.rank == 0:
        listener = _listener(rank_info)
        host = rank_info.leader_host
        port = listener.getsockname()[1]
        settings: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach(), **_STORE}
        store = distributed.TCPStore("127.0.0.1", port, rank_info.size, True, _NO_DEADLINE, **settings)
        rank_info.shared_notes.post("address", [host, port])
    else:
        while not (address := rank_info.shared_notes.read("address")):
            time.sleep(0.05)
        host, port = address
        store = distributed.TCPStore(host, port, rank_info.size, False, _NO_DEADLINE, **_STORE)
    # A machine's own name often means its loopback, so the other machines say where the leader really is.
    store.set(f"leader-for-{rank_info.rank}", _address_of(host))
    seen = [store.get(f"leader-for-{rank}").decode() for rank in range(rank_info.size)]
    leader = min(seen, key=lambda each: ip_address(each).is_loopback)
    if interface := _interface_towards(leader, port):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return store


def _listener(rank_info: RankInfo) -> socket.socket:
    """Returns a socket on a free port: on loopback for one machine, and otherwise for IPv4 and any IPv6."""
    if rank_info.local_size == rank_info.size:
        return socket.create_server(("127.0.0.1", 0), backlog=rank_info.size)
    has_both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_both else socket.AF_INET
    return socket.create_server(("", 0), family=family, backlog=rank_info.size, dualstack_ipv6=has_both)


def _address_of(host: str) -> str:
    """Returns the host's IPv4 address, or if it has none its IPv6 address."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return min((str(address[0]) for *_, address in found), key=lambda address: ip_address(address).version)


def _interface_towards(address: str, port: int) -> str | None:
    """Returns the name of the network interface through which this machine reaches the address."""
    family = socket.AF_INET6 if ip_address(address).version == 6 else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect((address, port))  # This sends nothing.
        own = route.getsockname()[0]
    return next((name for name, found in psutil.net_if_addrs().items() if own in [x.address for x in found]), None)
