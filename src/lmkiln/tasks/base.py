"""All that the training loop knows of a task. As it stands, it trains on blocks of text, and lacks only `rows`.

Methods import the model code themselves, so that preparing data and replaying batches need no torch.
"""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from lmkiln.config.commands import GenerateOptions
from lmkiln.config.plan import Plan, Shape, Traits
from lmkiln.data.preparation import Preparation, Prepared
from lmkiln.data.prepared_text import PreparedText
from lmkiln.data.rows import NO_TARGET, Batch, Blocks, TokenBlocks, spaced_blocks
from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.data.tokenizer_training import Role
from lmkiln.errors import InputError
from lmkiln.hub import locate

if TYPE_CHECKING:
    from torch import Tensor

    from lmkiln.models.building import Model
    from lmkiln.models.configs import Config
    from lmkiln.models.objective import Objective

Assess = Callable[[Batch], tuple[float, np.ndarray]]  # A batch's summed loss, and the objective's other outputs.
Metrics = dict[str, float]


Key = tuple[int, ...]  # A seed for numpy's default_rng.
VALIDATION_KEY = 2**63  # No seed is this large, so validation's noise is nobody else's.


class Task:
    """What is trained on, and how it is scored. The members down to `sample` are public, and the rest are not."""

    role: ClassVar[Role] = "decoder"
    special_tokens: ClassVar[Sequence[str]] = ()  # Added to the tokenizer. Their spelling in the text stays text.
    added_tokens: int = 0  # How many `rows` adds to each block.

    def token_id(self, spelling: str) -> int:
        return self.tokenizer.token_id(spelling)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.ids([text])[0]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    @property
    def end_id(self) -> int:
        """The token that ends a document."""
        return self.tokenizer.end_id

    def rows(self, blocks: list[np.ndarray], keys: list[Key], length: int) -> Batch:
        """From blocks of up to `length + 1 - added_tokens` ids, rows of up to `length`.

        It must depend on its arguments alone: any randomness for a block comes from its key.
        """
        raise InputError(f"{type(self).__name__} needs a method rows(self, blocks, keys, length).")

    def loss(self, model: "Model", batch: Batch) -> "Tensor":
        """Override it for a loss other than cross-entropy. It must be the sum over the batch's targets, whose
        arrays are here tensors on the model's device."""
        from lmkiln.models.own_loss import cross_entropy

        return cross_entropy(model, batch)

    def metrics(self, model: "Model") -> Metrics:
        """Further figures for each validation."""
        return {}

    def sample(self, model: "Model") -> str:
        """Something to show of what the model can do."""
        from lmkiln.models.decoding import StockDecoder, continue_texts

        if self.role != "decoder":
            return ""
        middle = len(self._text.valid) // 2
        words = self.decode(self._text.valid[middle : middle + 24].tolist()).split()
        options = GenerateOptions(max_new_tokens=64)
        return continue_texts(StockDecoder(model, self.tokenizer), [" ".join(words[1:-1][:4])], options)[0]

    next_command: ClassVar[str] = 'generate {} --prompt "The"'
    chats: ClassVar[bool] = False
    data: Prepared

    def __init__(self, preparation: Preparation) -> None:
        self.options, self.reporter = preparation.options, preparation.reporter
        self.asked = self.options  # As the user gave them, before any base model was converted.
        self._blocks = cache(self._make_blocks)
        self.data = self.prepare(preparation)

    @property
    def tokenizer(self) -> TextTokenizer:
        return self.data.tokenizer

    @property
    def pipeline(self) -> str:
        """The finished model's kind, as the Hub and transformers name it."""
        return {"encoder": "fill-mask", "classifier": "text-classification", "seq2seq": "translation"}.get(
            self.role, "text-generation"
        )

    def prepare(self, preparation: Preparation) -> Prepared:
        if self.role not in ("decoder", "encoder"):
            raise InputError(f'{type(self).__name__}.role must be "decoder" or "encoder".')
        return PreparedText(preparation, self.role, self.special_tokens)

    @property
    def _text(self) -> PreparedText:
        assert isinstance(self.data, PreparedText)
        return self.data

    def _room(self, length: int) -> int:
        if length <= self.added_tokens:
            raise InputError(
                f"Rows of {length} tokens have no room for text beside the special ones. Raise --data.length."
            )
        return length - self.added_tokens

    def _make_blocks(self, length: int) -> Blocks:
        return self._text.blocks(self._room(length))

    def _rows(self, blocks: Sequence[np.ndarray], keys: list[Key], length: int) -> Batch:
        batch = self.rows(
            [block if block[-1] != NO_TARGET else block[block != NO_TARGET] for block in blocks], keys, length
        )
        if not isinstance(batch, Batch) or batch.input_ids.shape[1] > length:
            raise InputError(
                f"{type(self).__name__}.rows must return a Batch with rows of at most {length} tokens. "
                "If it adds tokens to a block, say how many in added_tokens."
            )
        return batch

    def traits(self) -> Traits:
        if self.role == "decoder":
            return Traits(short_rows=None)
        return Traits(arch="modernbert", head_size=32, contexts=(128, 128, 512, 512), short_rows=None)

    def objective(self, model: "Model", plan: Plan) -> "Objective":
        from lmkiln.models.decoder_loss import decoder_loss
        from lmkiln.models.encoder_loss import encoder_loss
        from lmkiln.models.own_loss import OwnLoss

        if type(self).loss is not Task.loss:
            return OwnLoss(model, plan.setup, self.loss)
        return (decoder_loss if self.role == "decoder" else encoder_loss)(model, plan.setup, plan.model.dropout)

    def blocks_per_epoch(self, plan: Plan) -> int:
        return self._blocks(plan.block_length).per_epoch()

    def blocks_in_step(self, plan: Plan, position: int, tokens: int) -> int:
        """How many blocks from this position on make a step of about this many tokens."""
        return tokens // plan.block_length

    def batch(self, plan: Plan, position: int, blocks: int, length: int) -> Batch:
        """A pure function of the prepared data, the seed and these arguments."""
        return self._rank_batch(plan, position, blocks, length, 0, 1)

    def batch_for_rank(self, plan: Plan, position: int, blocks: int, length: int, rank: int, ranks: int) -> Batch:
        """One rank's rows of `batch`, perhaps with less padding. There may be none."""
        if type(self).batch is not Task.batch:
            return self.batch(plan, position, blocks, length).share(rank, ranks)
        return self._rank_batch(plan, position, blocks, length, rank, ranks)

    def _rank_batch(self, plan: Plan, position: int, blocks: int, length: int, rank: int, ranks: int) -> Batch:
        """Built-in tasks make only the rank's rows. A user's `rows` may combine blocks, so it is given them all."""
        positions = np.arange(position, position + blocks)
        keys: list[Key] = [(self.options.seed, each) for each in positions.tolist()]
        return self._rows(list(self._blocks(plan.block_length).take(positions)), keys, length).share(rank, ranks)

    def rehearsal_batch(self, rows: int, length: int) -> Batch:
        """Made-up rows that cost as much time and memory as real ones of this size can."""
        blocks = np.random.default_rng(0).integers(0, self.tokenizer.size, (rows, self._room(length) + 1))
        return self._rows(list(blocks), [(VALIDATION_KEY, row) for row in range(rows)], length)

    def validate(self, assess: Assess, model: "Model", plan: Plan, length: int) -> Metrics:
        """`loss` and the task's own metrics, on the same sample each time."""
        total, targets, text = 0.0, 0, self._text
        for chosen in spaced_blocks(
            TokenBlocks(text.valid, self._room(length), text.separator), plan.validation.tokens
        ):
            batch = self._rows(
                [block for _, block in chosen], [(VALIDATION_KEY, number) for number, _ in chosen], length
            )
            total, targets = total + assess(batch)[0], targets + batch.targets
        return {"loss": total / max(1, targets)}

    def untrained_metrics(self, plan: Plan) -> Metrics | None:
        """What `validate` would give for a new model, if that is known without one."""
        return None

    def badness(self, metrics: Metrics) -> tuple[float, ...]:
        """The best model is the one with the least."""
        return (metrics["loss"],)

    def usage(self) -> str:
        """Python for the model card, which prints something with stock transformers from inside the model's folder."""
        if self.role == "encoder":
            return self._with_pipeline('print(model(f"It was a {model.tokenizer.mask_token} day.")[0]["sequence"])')
        return self._with_pipeline('print(model("Once", max_new_tokens=12)[0]["generated_text"])')

    def _with_pipeline(self, use: str) -> str:
        return f'from transformers import pipeline\n\nmodel = pipeline("{self.pipeline}", model=".")\n{use}'

    def account(self, plan: Plan) -> dict[str, Any]:
        return self.data.account()

    def config(self, shape: Shape | None) -> "Config":
        from lmkiln.models import configs

        options = self.options
        if options.base:
            dropout = shape.dropout if shape else 0
            has_stock_pass = bool(shape and shape.has_stock_pass)
            config = configs.base_config(
                locate(options.base, "model"), self.role, options.model, dropout, has_stock_pass
            )
        else:
            assert shape is not None
            config = configs.new_config(shape, self.tokenizer, options.model.set, self.role)
        if self.role == "decoder":  # A base model's tokenizer may have a template that its weights never saw.
            config.lmkiln_chats = self.chats
        return config

    def base_shape(self) -> Shape:
        """The shape of the model given with --base."""
        from lmkiln.models.configs import shape_of

        return shape_of(self.config(None), self.role).model_copy(update={"initialisation": "base"})

    def settle(self, shape: Shape) -> Shape:
        """The shape that the model will really have, after --model.set, with its parameters counted."""
        from lmkiln.models.building import can_start_tuned
        from lmkiln.models.configs import has_fast_forward, shape_of

        has_stock_pass = self._needs_stock_pass()
        config = self.config(shape.model_copy(update={"has_stock_pass": has_stock_pass}))
        real = shape_of(config, self.role)
        tuned = shape.initialisation == "tuned" and can_start_tuned(config, self.role)
        real.initialisation = "tuned" if tuned else "base" if self.options.base else "stock"
        real.output_share = shape.output_share
        real.has_stock_pass = has_stock_pass
        if has_fast_forward(config) and not has_stock_pass:
            real.dropout = shape.dropout  # Our own forward pass applies it, so the config has none.
        elif self.options.model.dropout and not real.dropout:
            raise InputError(
                f"--model.dropout can't be applied: the {config.model_type} config has no field for it that lmkiln "
                "knows, or --model.set has turned them off.\nLeave it out, and name any field with --model.set."
            )
        real.vocab_size = max(real.vocab_size, self.data.tokenizer.size)
        if rank := self.options.lora.rank:  # About: it depends on the layers that are adapted.
            real.trained_parameters = rank * real.layers * (11 * real.width + 3 * real.mlp)
        return real

    def _needs_stock_pass(self) -> bool:
        """Whether training calls the stock model, even one for which lmkiln has a forward pass of its own."""
        has_adapted_encoder = self.role == "encoder" and bool(self.options.lora.rank)
        return self.role == "classifier" or has_adapted_encoder or type(self).loss is not Task.loss

    def has_fused_kernels(self, shape: Shape) -> bool:
        from lmkiln.models.configs import has_fast_forward

        return has_fast_forward(self.config(shape)) and not self.options.lora.rank and type(self).loss is Task.loss

    def model(self, shape: Shape) -> "Model":
        """The model before its first step, on the CPU."""
        from lmkiln.models import building, lora

        config, options = self.config(shape), self.options
        if not options.base:
            return building.new_model(config, shape.initialisation == "tuned", options.seed, self.role)
        place = locate(options.base, "model")
        model, new = building.load_model(place, config, self.role, self.data.tokenizer.size, options.seed)
        if options.lora.rank:
            lora.add_adapters(model, options.lora, new)
        return model

    def prime(self, model: "Model", plan: Plan) -> None:
        """Set what can be learnt from the data without steps. Called once, before the first checkpoint."""

    def tune(self, model: "Model", plan: Plan, has_time: Callable[[int], bool]) -> bool:
        """Choose settings for the finished model, asking first if there is time for n trials. True if it chose."""
        return False

    def results(self) -> dict[str, Any]:
        """For the summary."""
        return {}

    def add_files(self, folder: Path) -> None:
        """To a model folder that is being written."""
