"""Puts an embedding model's pooling into its export, so that another runtime gives the finished vector."""

from pathlib import Path

import torch
from torch import Tensor

from lmkiln.tasks.commands import ExportedHead
from lmkiln.tasks.embed.encoder import Pooler
from lmkiln.tasks.embed.modules import Modules


class PoolingHead(ExportedHead):
    def __init__(self, modules: Modules, width: int) -> None:
        super().__init__()
        self._settings = modules
        self._width = width
        self.pooler = Pooler(modules)
        # A graph can't know where a prompt ends, so a model that leaves its prompts out of the pooling has none.
        if modules.pools_prompt or not any(modules.prompts.values()):
            self.outputs = ("sentence_embedding",)

    def forward(self, output: Tensor, attention_mask: Tensor) -> tuple[Tensor, ...]:
        if not self.outputs:
            return ()
        unpooled = torch.zeros_like(attention_mask[:, 0])
        return (self.pooler.finished(self.pooler.pooled(output, attention_mask, unpooled)),)

    def add_files(self, folder: Path) -> None:
        self._settings.write(folder, self._width)
