"""Chooses, builds and starts a task's model. Methods import torch themselves, so that planning a run needs none."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkiln.config.plan import Plan, Setup, Shape, Traits
from lmkiln.data.tokenizers.factory import named_tokenizer
from lmkiln.hub.names import locate
from lmkiln.scoring.findings import Section
from lmkiln.tasks.base import BaseTask, ExampleTask, Metrics
from lmkiln.tasks.batch_source import BatchSource, Divided, EvalStep
from lmkiln.tasks.card_code import generation_limits, with_pipeline
from lmkiln.tasks.example_batches import ExampleBatches
from lmkiln.tasks.kinds import DECODER, ENCODER, KINDS, config_of_kind
from lmkiln.tasks.review import Review
from lmkiln.util import own_code
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from lmkiln.models.builder import Model
    from lmkiln.models.configs import Config
    from lmkiln.models.forward.objective import Objective
    from lmkiln.models.forward.trial_model import TrialModel
    from lmkiln.models.frozen_base import FrozenBase

ENCODER_TRAITS = Traits(arch="modernbert", head_size=32, contexts=(128, 128, 512, 512), short_rows=None)
# For a model that gives a few numbers for each row or token. These are estimates, whose result
# benchmarks/classifiers.py measures.
HEAD_TRAITS = Traits(
    arch="modernbert",
    head_size=32,
    output_share=0.0,
    signal=0.1,
    rates=(0.003, 0.05, 0.003, 0.003),
    tuning_rates=(0.006, 0.12, 0.0004, 0.001),
    batch_scale=0.5,
    keeps_best=True,
)
NEW_HEAD_RATE_SCALE = 10  # A new output layer on a trained model has further to go than the rest.


class Recipe:
    """As it stands, it serves a user's own `Task`."""

    chats = False  # Whether `generate` should use the tokenizer's chat template for the finished model.

    def __init__(self, task: Any, batches: Any) -> None:
        self.task: BaseTask = task
        self.batches: BatchSource = batches
        self.options = task.options
        self.kind = self.batches.kind

    @property
    def has_own_loss(self) -> bool:
        return type(self.task).loss is not BaseTask.loss

    def traits(self) -> Traits:
        """Returns what the planner needs to know of the task."""
        return Traits(short_rows=None) if self.kind == DECODER else ENCODER_TRAITS

    def trial_model(self) -> "TrialModel":
        """Returns the tiny model that a device is tried with, which uses the same kernels as the real one."""
        from lmkiln.models.forward import trial_model

        return trial_model.tiny_decoder(DECODER) if self.kind == DECODER else trial_model.tiny_encoder(ENCODER)

    def config(self, shape: Shape | None) -> "Config":
        """Returns the config of a model of this shape. With no shape, it is that of --base."""
        from lmkiln.models import configs
        from lmkiln.models.kept_layers import keep_layers

        options = self.options
        if options.base:
            place = locate(options.base, "model")
            config = configs.base_config(config_of_kind(place, self.kind), place, self.kind, options.model, shape)
            for name in ("lmkiln_task", "lmkiln_length", "lmkiln_predicts"):  # The base may come from another task.
                config.__dict__.pop(name, None)
            if not configs.own_class_of(config):
                config.__dict__.pop("lmkiln_role", None)
            keep_layers(config, options.model)
        else:
            assert shape is not None
            config = configs.new_config(shape, self.task.tokenizer, options.model.set, self.kind)
        if self.kind == DECODER:  # A base model's tokenizer may have a template that its weights never saw.
            config.lmkiln_chats = self.chats
        if isinstance(self.task, ExampleTask):
            self.task.configure(config)
        return config

    def base_shape(self) -> Shape:
        """Returns the shape of the model given with --base."""
        from lmkiln.models.configs import shape_of

        return shape_of(self.config(None), self.kind).model_copy(update={"initialisation": "base"})

    def resolve_shape(self, shape: Shape) -> Shape:
        """Returns the shape that the model will really have, after --model.set, with its parameters counted."""
        from lmkiln.models.builder import can_start_tuned
        from lmkiln.models.configs import has_fast_forward, shape_of

        has_stock_pass = self._needs_stock_pass()
        config = self.config(shape.model_copy(update={"has_stock_pass": has_stock_pass}))
        real = shape_of(config, self.kind)
        is_tuned = shape.initialisation == "tuned" and can_start_tuned(config, self.kind)
        real.initialisation = "tuned" if is_tuned else "base" if self.options.base else "stock"
        real.output_share = shape.output_share
        real.sampled_tokens = shape.sampled_tokens
        real.has_stock_pass = has_stock_pass
        real.has_tuning_pass = self._has_tuning_pass(config)
        real.has_dropout_with_adapters = bool(self.options.lora.rank)
        if has_fast_forward(config) and not has_stock_pass:
            real.dropout = shape.dropout  # Our own forward pass applies it, so the config has none.
        elif self.options.model.dropout and not real.dropout:
            raise InputError(
                f"--model.dropout can't be applied: the {config.model_type} config has no field for it that lmkiln "
                "knows, or --model.set has turned them off.\nLeave it out, and name any field with --model.set."
            )
        has_new_tokens = self.task.tokenizer.size > real.vocab_size
        real.vocab_size = max(real.vocab_size, self.task.tokenizer.size)
        if rank := self.options.lora.rank:  # This is an estimate: it depends on the layers that are adapted.
            real.trained_parameters = rank * real.layers * (11 * real.width + 3 * real.mlp)
            real.trained_parameters += real.table_parameters if has_new_tokens or self._fills_spare_rows else 0
            real.base_precision = self._frozen_base(config).precision()
        return real

    def _needs_stock_pass(self) -> bool:
        """Tells whether training calls the stock model, even one for which lmkiln has a forward pass of its own."""
        has_adapted_encoder = self.kind == ENCODER and bool(self.options.lora.rank)
        return self.kind.has_new_head or has_adapted_encoder or self.has_own_loss

    def _has_tuning_pass(self, config: "Config") -> bool:
        from lmkiln.models.forward.llama import is_llama_like

        is_trained_decoder = bool(self.options.base) and self.kind == DECODER
        return is_trained_decoder and not self._needs_stock_pass() and is_llama_like(config)

    def has_fused_kernels(self, shape: Shape) -> bool:
        from lmkiln.models.configs import has_fast_forward

        if shape.has_tuning_pass:
            return True
        return not (self._needs_stock_pass() or self.options.lora.rank) and has_fast_forward(self.config(shape))

    def model(self, shape: Shape) -> "Model":
        """Returns the model before its first step, on the CPU."""
        from lmkiln.models import builder, lora

        config = self.config(shape)
        options = self.options
        if not options.base:
            return builder.new_model(config, shape.initialisation == "tuned", options.seed, self.kind)
        if shape.base_precision:
            return self._frozen_base(config).with_adapters(shape.base_precision, options.lora, self._fills_spare_rows)
        place = locate(options.base, "model")
        model, new = builder.load_model(place, config, self.kind, self.task.tokenizer.size, options.seed)
        if options.lora.rank:
            lora.add_adapters(model, options.lora, new)
        return model

    def freeze(self, model: "Model", plan: Plan) -> None:
        """Freezes the layers that the plan names, and turns off dropout where it has none."""
        from lmkiln.models.freezing import freeze_layers, freeze_parts, switch_off_dropout

        count = plan.model.frozen_layers
        parts = plan.model.frozen_parts
        has_new_tokens = bool(count or parts) and self.task.tokenizer.size > self.config(None).vocab_size
        if has_new_tokens and "embeddings" in parts:
            raise InputError("This data adds tokens to --base, which frozen embeddings can't learn. Change --freeze.")
        freeze_layers(model, count, with_embeddings=not has_new_tokens)
        freeze_parts(model, parts)
        if plan.fine_tuning and not plan.fine_tuning.has_dropout:
            switch_off_dropout([model])

    def frozen_base(self, shape: Shape) -> "FrozenBase":
        """Returns the base of a run with adapters."""
        return self._frozen_base(self.config(shape))

    def _frozen_base(self, config: "Config") -> "FrozenBase":
        from lmkiln.models.frozen_base import FrozenBase

        place = locate(str(self.options.base), "model")
        return FrozenBase(place, config, self.kind, self.task.tokenizer.size, self.options.seed)

    @cached_property
    def _fills_spare_rows(self) -> bool:
        """Tells whether the task has added tokens to the base's tokenizer, which may fit its embedding as it is."""
        name = str(self.options.named_tokenizer)
        return self.task.tokenizer.size > named_tokenizer(name, self.task.reporter, self.kind.tokenizer).size

    def objective(self, model: "Model", plan: Plan | None = None) -> "Objective":
        """Returns the module that computes the loss. With no plan, it is for evaluating in fp32."""
        from lmkiln.models.forward.decoder import decoder_loss
        from lmkiln.models.forward.encoder import encoder_loss
        from lmkiln.models.forward.llama import LlamaLoss
        from lmkiln.models.forward.own_loss import OwnLoss
        from lmkiln.models.forward.whole_batch import WholeBatchLoss

        setup = plan.setup if plan else Setup()
        if isinstance(self.task, ExampleTask) and self.task.has_batch_loss:
            return WholeBatchLoss(model, setup, self.task.row_outputs, self.task.batch_loss)
        if self.has_own_loss:
            return OwnLoss(model, setup, self.task.loss)
        dropout = 0.0
        if plan and (plan.model.has_dropout_with_adapters or not self.options.lora.rank):
            dropout = plan.model.dropout
        if plan and plan.model.has_tuning_pass:
            return LlamaLoss(model, setup, dropout)
        return (decoder_loss if self.kind == DECODER else encoder_loss)(model, setup, dropout)

    def teacher_objective(self, model: "Model", setup: Setup) -> "Objective":
        """Returns the module that runs the model of --teacher, once that has been found to suit the task."""
        from lmkiln.models.forward.decoder import decoder_loss

        return decoder_loss(model, setup)

    def divide_work(self, divided: Divided) -> None:
        """Is told how the ranks share what validation does with the model itself, such as decoding."""

    def initialise_from_data(self, model: "Model", plan: Plan) -> None:
        """Sets the weights that can be learnt without steps. It is called once, before the first checkpoint."""

    @property
    def may_sample_softmax(self) -> bool:
        """Whether the model is sure to be a new one, trained by lmkiln's own recipe and forward pass."""
        options = self.options
        is_other_model = options.base or options.model.arch or options.model.set
        return not (is_other_model or options.optimizer.lr or options.teacher or self._needs_stock_pass())

    def target_counts(self, plan: Plan) -> "np.ndarray":
        """Returns about how often each token is a target. Only a task whose softmax may be sampled is asked."""
        raise NotImplementedError

    def solve_head(self, objective: Any, plan: Plan, eval_step: EvalStep, has_time: Callable[[], bool]) -> None:
        """Fits a new head to `plan.head_examples`, or as many as there is time for. Every rank calls it, once."""

    def before_first_step(self, model: "Model", plan: Plan) -> None:
        """Changes a new run's weights once they have been validated, and kept as the best so far."""

    def untrained_metrics(self, plan: Plan) -> Metrics | None:
        """Returns what a new model would score in validation, if that is known without one."""
        return None

    def selection_metric(self, metrics: Metrics) -> tuple[float, ...]:
        """Returns the figures by which the best step is chosen. Lower is better, and later ones break ties."""
        return (metrics["loss"],)

    def selection_margin(self, metrics: Metrics) -> float:
        """Returns by how much of the first of those an earlier step must lead, to be kept in place of the last."""
        return 0.0

    def tune(self, model: "Model", plan: Plan, has_time: Callable[[int], bool]) -> bool:
        """Chooses settings for the finished model, asking first if there is time for n trials. Tells if it chose."""
        return False

    def calibrate(self, model: "Model", calibration: dict[str, Any]) -> Metrics:
        """Applies the calibration that the kept weights' validation found, and returns the metrics that it changes.

        It is called once, after the last checkpoint, on a model that may be sharded.
        """
        return {}

    def review_seconds(self, budget_seconds: float) -> float:
        """Returns how much of a time budget must be kept for `sections`."""
        return 0.0

    def outputs(self, model: "Model", review: Review) -> dict[str, str]:
        """Returns what a base model writes for a few inputs before the first step. `sections` gets it back."""
        return {}

    def sections(self, model: "Model", review: Review) -> list[Section]:
        """Returns tables for the report that are made only once, with the finished model. Every rank calls it."""
        return []

    def results(self) -> dict[str, Any]:
        """Returns further entries for summary.json."""
        return {}

    def add_files(self, folder: Path) -> None:
        """Adds the task's own files to a model folder that is being written."""

    def usage(self, context: int) -> str:
        """Returns Python for the model card, which uses the model with stock transformers from inside its folder."""
        if self.kind == ENCODER:
            use = 'text = f"It was a {model.tokenizer.mask_token} day. A dog runs in the park."\n'
            use += 'print(model(text, tokenizer_kwargs={"truncation": True})[0]["sequence"])'
            return with_pipeline("fill-mask", context, use)
        use = f'text = "A dog runs in the park."\nprint(model(text, {generation_limits(context)})[0]["generated_text"])'
        return with_pipeline("text-generation", context, use)


class OwnExampleRecipe(Recipe):
    """Serves a user's own `ExampleTask`. Its arrays mean what it says they do, so the stock model is always called."""

    task: ExampleTask
    batches: ExampleBatches

    @property
    def has_own_loss(self) -> bool:
        return True

    def traits(self) -> Traits:
        traits = super().traits()
        if self.kind.has_new_head:
            traits = replace(HEAD_TRAITS, output_rate_scale=NEW_HEAD_RATE_SCALE if self.options.base else 1)
        lengths = self.batches.data.row_lengths(0)
        length = self.task.length
        # lmkiln can't cut such an example, and one with several sequences has more tokens than a row.
        return replace(traits, contexts=(length,) * 4, row_lengths=lengths, longest_side=min(length, max(lengths)))

    def config(self, shape: Shape | None) -> "Config":
        config = super().config(shape)
        config.lmkiln_task = own_code.short(self.options.task)
        config.lmkiln_length = self.task.length
        if type(self.task).predict is not ExampleTask.predict:
            config.lmkiln_predicts = True
        if self.kind.name not in KINDS:
            config.lmkiln_role = self.kind.name
        if self.kind.has_new_head:
            config.pad_token_id = self.task.tokenizer.pad_id  # A decoder finds each row's last token by it.
        return config

    def results(self) -> dict[str, Any]:
        return {"code": own_code.place_of(self.options.task)}

    def usage(self, context: int) -> str:
        name = self.kind.auto_class
        return (
            f"from transformers import {name}, AutoTokenizer\n\n"
            f'tokenizer = AutoTokenizer.from_pretrained(".")\nmodel = {name}.from_pretrained(".")\n'
            'text = "A dog runs in the park."\n'
            f'inputs = tokenizer(text, truncation=True, max_length={context}, return_tensors="pt")\n'
            "print(model(**inputs).keys())"
        )
