"""Builds an embedding model, and saves it for sentence-transformers."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lmkiln.config.plan import Plan, Setup, Shape, Traits
from lmkiln.tasks.base import Metrics
from lmkiln.tasks.embed.batches import EmbedBatches
from lmkiln.tasks.embed.task import Embed
from lmkiln.tasks.recipe import HEAD_TRAITS, Recipe

if TYPE_CHECKING:
    from lmkiln.models.builder import Model
    from lmkiln.models.forward.objective import Objective

# These are estimates, whose result benchmarks/search_race.py measures.
_BATCH_SCALE = 6.0  # A larger batch has more negatives.


class EmbedRecipe(Recipe):
    task: Embed
    batches: EmbedBatches

    def traits(self) -> Traits:
        lengths = self.batches.data.row_lengths(0)
        return replace(
            HEAD_TRAITS,
            batch_scale=_BATCH_SCALE,
            contexts=(self.task.length,) * 4,
            row_lengths=lengths,
            longest_side=min(self.task.length, max(lengths)),
            freezes=True,
        )

    def has_fused_kernels(self, shape: Shape) -> bool:
        from lmkiln.models.forward.bert import is_bert_like

        return is_bert_like(self.config(shape))

    def model(self, shape: Shape) -> "Model":
        model = super().model(shape)
        if pooler := getattr(model, "pooler", None):  # BERT's own has no part in the vectors.
            pooler.requires_grad_(False)
        return model

    def objective(self, model: "Model", plan: Plan | None = None) -> "Objective":
        from lmkiln.tasks.embed.encoder import TextEncoder

        self.task.encoder = TextEncoder(model, self.task.modules, plan.setup if plan else Setup())
        return super().objective(model, plan)

    def selection_metric(self, metrics: Metrics) -> tuple[float, ...]:
        """The loss of scored pairs follows their worst mistake, so there it only breaks ties."""
        return (-metrics.get("spearman", 0.0), metrics["loss"])

    def add_files(self, folder: Path) -> None:
        """Training on short rows doesn't shorten what the saved model reads."""
        from lmkiln.models.configs import context_of, read_config

        config = read_config(str(folder))
        modules = self.task.modules
        usual = min(context_of(config), modules.length or self.batches.longest_default_row)
        replace(modules, length=max(usual, self.task.length)).write(folder, config.hidden_size)

    def usage(self, context: int) -> str:
        return (
            "from sentence_transformers import SentenceTransformer\n\n"
            'model = SentenceTransformer(".")\n'
            'query = model.encode_query("Where does the dog run?")\n'
            'passages = model.encode_document(["A dog runs in the park.", "It rained all day."])\n'
            "print(model.similarity(query, passages))"
        )
