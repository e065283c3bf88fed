"""A new model's shape at a given width, and how many weights and how much arithmetic a shape has."""

import math

from lmkiln.config.limits import MAX_LAYERS
from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Shape, Traits
from lmkiln.util.own_code import short

_WIDTH_PER_LAYER = 64  # As in nanochat. benchmarks/sweep.py tries other depths.
_MLP_RATIO = 2.5  # A gated MLP's three matrices then hold about as much as a plain one's two at 4 times the width.
_SAVED_BYTES_PER_SECOND = 5e8  # An estimate for a local disk, with the checksum.


def new_shape(options: TrainOptions, traits: Traits, vocab_size: int, width: int, layers: int | None) -> Shape:
    """Returns the task's usual shape at this width. The planner sets its context later."""
    heads = options.model.heads
    if heads:  # Rotary positions need heads of an even size.
        width = max(1, round(width / (2 * heads))) * 2 * heads
    largest = traits.head_size if width < 256 else 64
    head_size = next(size for size in (largest, 32, 16, 8, 4, 2) if width % size == 0 and width >= min(4, 2 * size))
    shape = Shape(
        arch=short(options.model.arch or traits.arch),
        layers=layers or min(MAX_LAYERS, max(2, width // _WIDTH_PER_LAYER)),
        width=width,
        heads=heads or width // head_size,
        mlp=math.ceil(_MLP_RATIO * width / 32) * 32,
        context=2,
        vocab_size=vocab_size,
        parameters=0,
        output_share=traits.output_share,
        initialisation="stock" if options.optimizer.lr else "tuned",
    )
    if traits.has_two_sides:  # The encoder is the deeper, because reading is cheaper than writing and does more good.
        shape.layers = layers or min(12, max(2, width // _WIDTH_PER_LAYER + 1))
        shape.decoder_layers = layers or shape.layers - 1
        shape.mlp = width * (2 if width < 512 else 4)
    has_untied_output = shape.output_share and not shape.decoder_layers
    tables = 2 if has_untied_output else 1
    shape.parameters = _layer_parameters(shape) + tables * width * vocab_size
    return shape


def distance_from_size(shape: Shape, size: int) -> float:
    """Returns how far a shape is from the wanted size and, with far less weight, from the usual depth."""
    size_error = abs(math.log(shape.parameters / size))
    depth_error = abs(math.log(shape.layers * _WIDTH_PER_LAYER / shape.width))
    return size_error + 0.07 * depth_error


def matrix_parameters(shape: Shape) -> int:
    """Returns how many weights a token is multiplied by, on average."""
    output = round(shape.output_share * shape.width * (shape.sampled_tokens or shape.vocab_size))
    sides = 2 if shape.decoder_layers else 1  # A token goes through only one of them.
    return _layer_parameters(shape) // sides + output


def flops_per_token(shape: Shape, length: float) -> float:
    """Returns the cost of training on a token in rows of this length, as Kaplan et al. (2020) count it."""
    attention = shape.layers * shape.width * length
    # Frozen layers need no backward pass, which is two thirds of the cost.
    frozen_share = shape.frozen_layers / (shape.layers + shape.decoder_layers)
    in_layers = _layer_parameters(shape) // (2 if shape.decoder_layers else 1) + attention
    return 6 * (matrix_parameters(shape) + attention) - 4 * frozen_share * in_layers


def model_save_seconds(shape: Shape) -> float:
    """Returns about how long it takes to write the finished model."""
    return 4 * shape.parameters / _SAVED_BYTES_PER_SECOND


def _layer_parameters(shape: Shape) -> int:
    if not shape.decoder_layers:
        return shape.layers * shape.width * (4 * shape.width + 3 * shape.mlp)
    attentions = shape.layers + 2 * shape.decoder_layers
    mlps = shape.layers + shape.decoder_layers
    return shape.width * (4 * shape.width * attentions + 2 * shape.mlp * mlps)
