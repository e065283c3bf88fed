"""Records work on a GPU as a CUDA graph."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


class Recorder:
    """Makes recordings that share their working memory, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()

    def has_room(self) -> bool:
        """Tells whether a recording's own copy of a pass's memory fits beside the passes that aren't recorded."""
        free, _ = torch.cuda.mem_get_info(self._device)
        return free > torch.cuda.max_memory_allocated(self._device)

    def record(self, work: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Records `work` without running it. Returns what runs it, and its result, whose tensors each run fills in."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the next line's mode is a prototype.
            # Waiting for the GPU would leave CUDA unusable here. This makes it a plain error first.
            torch.cuda.set_sync_debug_mode("error")
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return graph.replay, result
