"""Chooses the length of a row and the size of a batch, and how they change during a run."""

from dataclasses import dataclass

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Shape, Stage, Traits
from lmkiln.planning.scaling import ANCHOR_BATCH, ANCHOR_TOKENS, FEWEST_STEPS, MANY_PASSES, power_of_two
from lmkiln.util.errors import InputError

_SHORT_ROWS_SHARE = 0.7  # Of the budget. benchmarks/sweep.py compares the result with other rows.
_BRIEF_RUN_TOKENS = 2.2e6  # From here, a new decoder's batch holds 16 rows of 256.
_SHORTEST_PACKED_ROW = 256
_LONGER_CONTEXT_FROM_TOKENS = (3e7, 3e8, 1e10)  # Estimates: no benchmark trains on so many tokens.
_RAMP_SHARE = 0.6  # Of the budget. It is a convention, and was not tuned.
_RAMP_STAGES = 12
_FEWEST_EXAMPLES = 8
_FEWEST_EXAMPLES_AFTER_SOLVING = 16  # On held-out rows of MRPC, they gave a lower loss than eight did.
# In a step of a published decoder. With these, the optimizer takes under a tenth of the step on a CPU.
_FEWEST_TOKENS_FOR_ADAPTERS = 256
_FEWEST_TOKENS_FOR_WEIGHTS = 512


@dataclass(frozen=True)
class BatchRules:
    """In its methods, `tokens` is how many the whole run trains on. Each choice is explained in `reasons`."""

    options: TrainOptions
    traits: Traits
    data_tokens: int
    base: Shape | None
    efficient_batch: int
    reasons: dict[str, str]

    def epoch_tokens(self, length: int) -> int:
        """Returns the tokens in one pass over the data, when examples are cut to `length`."""
        rows = self.traits.row_lengths
        if not rows:
            return self.data_tokens
        return sum(min(each, length) * count for each, count in rows.items())

    def tokens_per_block(self, length: int) -> float:
        """Returns the mean size of an example, or for packed text the length itself."""
        rows = self.traits.row_lengths
        if not rows:
            return length
        return self.epoch_tokens(length) / sum(rows.values())

    def default_length(self, tokens: float) -> int:
        """Returns the context that suits a run of this size."""
        contexts = self.traits.contexts
        if self.base:
            return min(self.base.context, contexts[0 if tokens < 5e6 else 2])
        return contexts[sum(tokens >= limit for limit in _LONGER_CONTEXT_FROM_TOKENS)]

    def row_length(self, tokens: float) -> int:
        """Returns the length of the run's longest rows."""
        options = self.options
        if options.model.context:
            self.reasons["context"] = "given"
        elif self.base:
            self.reasons["context"] = "from --base"
        else:
            self.reasons["context"] = "grows with the budget"

        given = options.data.length or options.model.context
        if rows := self.traits.row_lengths:
            if self.traits.longest_side:
                return max(rows)
            least = _SHORTEST_PACKED_ROW if self.traits.packs_examples else 2
            return min(given or self.default_length(tokens), max(least, *rows))
        wanted = self._brief_run_rows(tokens) or self.default_length(tokens)
        length = given or min(wanted, power_of_two(self.data_tokens / 4, 16, 2**20))
        return _dividing_length(length, options.batch_tokens) if options.batch_tokens else length

    def _brief_run_rows(self, tokens: float) -> int | None:
        is_brief = tokens < _BRIEF_RUN_TOKENS and tokens <= MANY_PASSES * self.data_tokens
        return self.traits.brief_run_rows if is_brief else None

    def batch_tokens(self, tokens: float, length: int, busy_share: float = 1.0) -> int:
        """Returns the global batch.

        A run that needs only `busy_share` of its time can let the device idle, and take more steps.
        """
        if self.options.batch_tokens:
            self.reasons["batch"] = "given"
            return self.options.batch_tokens
        if self.options.batch_ramp:
            self.reasons["batch"] = f"given; it grows over the first {_RAMP_SHARE:.0%}"
            return _whole_rows(self.options.batch_ramp[1], length)
        self.reasons["batch"] = "grows with the square root of the tokens"
        scale = self.traits.batch_scale
        has_examples = bool(self.traits.row_lengths)
        efficient = min(busy_share * self.efficient_batch, tokens / FEWEST_STEPS)
        useful = max(scale * ANCHOR_BATCH * (tokens / ANCHOR_TOKENS) ** 0.5, efficient)
        least = 1024 * min(1, scale)
        if self.traits.weight_size:
            fewest = _FEWEST_TOKENS_FOR_ADAPTERS if self.options.lora.rank else _FEWEST_TOKENS_FOR_WEIGHTS
            least = max(fewest, 1.5 * self.tokens_per_block(length))
        elif has_examples:
            examples = _FEWEST_EXAMPLES_AFTER_SOLVING if self.base and self.traits.solved_outputs else _FEWEST_EXAMPLES
            least = max(least, examples * self.tokens_per_block(length))
        batch = power_of_two(min(max(useful, least), self.data_tokens / 4), 1, 2**21)
        return batch if has_examples else _whole_rows(batch, length)

    def stages(self, shape: Shape, batch: int, length: int, passes: float) -> list[Stage]:
        """Returns the batch and the row length for each part of the run."""
        stages = self._length_stages(shape, batch, length, passes)
        if not self.options.batch_ramp:
            return stages
        first, last = (max(1, tokens // length) for tokens in self.options.batch_ramp)
        ramp = []
        for number in range(_RAMP_STAGES):
            blocks = first + (last - first) * number // _RAMP_STAGES
            start = _RAMP_SHARE * number / _RAMP_STAGES
            ramp.append(Stage(start=start, tokens=blocks * length, length=stages[0].length))
        return [*ramp, stages[0].model_copy(update={"start": _RAMP_SHARE}), *stages[1:]]

    def _length_stages(self, shape: Shape, batch: int, length: int, passes: float) -> list[Stage]:
        """Returns one stage, or two if the run does well to begin with short rows."""
        least = self.traits.short_rows or length
        cuts = [length // parts for parts in (4, 2) if length % parts == 0 and length // parts >= least]
        if self.traits.row_lengths:
            holding = "packed with examples" if self.traits.packs_examples else "one example a row,"
            self.reasons["rows"] = f"at most; {holding} of {self.tokens_per_block(length):.0f} on average"
        elif self.options.data.length:
            self.reasons["rows"] = "given"
        elif length == self.traits.brief_run_rows and length < shape.context:
            self.reasons["rows"] = "short, so that a small batch draws on more of the text"
        elif shape.initialisation != "tuned" or passes > MANY_PASSES or not cuts:
            self.reasons["rows"] = "one length throughout"
        else:
            self.reasons["rows"] = f"short rows cost less, and do as well for the first {_SHORT_ROWS_SHARE:.0%}"
            return [
                Stage(start=0, tokens=batch, length=cuts[0]),
                Stage(start=_SHORT_ROWS_SHARE, tokens=batch, length=length),
            ]
        return [Stage(start=0, tokens=batch, length=length)]


def _whole_rows(tokens: int, length: int) -> int:
    """Rounds a batch down to a whole number of rows, and at least one."""
    return max(1, tokens // length) * length


def _dividing_length(length: int, batch_tokens: int) -> int:
    """Returns the longest row, up to `length`, that divides a batch that the user gave."""
    if batch_tokens % length == 0:
        return length
    fitting = next(size for size in range(min(length, batch_tokens), 0, -1) if batch_tokens % size == 0)
    if fitting < min(8, batch_tokens):
        raise InputError(
            f"--batch-tokens {batch_tokens} doesn't divide into rows. "
            f"Give a multiple of {length}, or set --data.length."
        )
    return fitting
