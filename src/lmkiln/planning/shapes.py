"""A new model's shape at a given width, and how many weights a shape has."""

import math

from lmkiln.config.limits import MAX_LAYERS
from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Shape, Traits
from lmkiln.util.own_code import short


def new_shape(options: TrainOptions, traits: Traits, vocab_size: int, width: int, layers: int | None) -> Shape:
    heads = options.model.heads
    if heads:
        width = max(1, round(width / (2 * heads))) * 2 * heads
    largest = traits.head_size if width < 256 else 64
    head_size = next(size for size in (largest, 32, 16, 8, 4, 2) if width % size == 0 and width >= min(4, 2 * size))
    shape = Shape(
        arch=short(options.model.arch or traits.arch),
        layers=layers or min(MAX_LAYERS, max(2, width // 64)),
        width=width,
        heads=heads or width // head_size,
        mlp=math.ceil(2.5 * width / 32) * 32,
        context=2,
        vocab_size=vocab_size,
        parameters=0,
        output_share=traits.output_share,
        initialisation="stock" if options.optimizer.lr else "tuned",
    )
    if traits.has_two_sides:  # Reading is cheaper than writing, and does more good.
        shape.layers = layers or min(12, max(2, width // 64 + 1))
        shape.decoder_layers, shape.mlp = layers or shape.layers - 1, width * (2 if width < 512 else 4)
    tables = 2 if shape.output_share and not shape.decoder_layers else 1
    shape.parameters = _in_layers(shape) + tables * width * vocab_size
    return shape


def distance_from_size(shape: Shape, size: int) -> float:
    """Mostly from the wanted size, and a little from the usual depth of width / 64."""
    return abs(math.log(shape.parameters / size)) + 0.07 * abs(math.log(shape.layers * 64 / shape.width))


def matrix_parameters(shape: Shape) -> int:
    """Those that a token is multiplied by, on average."""
    output = round(shape.output_share * shape.width * shape.vocab_size)
    return _in_layers(shape) // (2 if shape.decoder_layers else 1) + output


def _in_layers(shape: Shape) -> int:
    if shape.decoder_layers:
        attentions, mlps = shape.layers + 2 * shape.decoder_layers, shape.layers + shape.decoder_layers
        return shape.width * (4 * shape.width * attentions + 2 * shape.mlp * mlps)
    return shape.layers * shape.width * (4 * shape.width + 3 * shape.mlp)
