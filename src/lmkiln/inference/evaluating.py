"""A decoder's loss on every token of some data, in bounded memory."""

from collections.abc import Iterator

from lmkiln.config.options import CleanOptions, EvaluateOptions
from lmkiln.config.plan import Setup
from lmkiln.data.corpus import Corpus
from lmkiln.data.holding_out import HoldOut
from lmkiln.data.rows import Batch
from lmkiln.data.sharding import Recipe
from lmkiln.data.store import stored
from lmkiln.errors import InputError
from lmkiln.events import Reporter
from lmkiln.inference.loading import load
from lmkiln.models.building import context_of
from lmkiln.models.decoder_loss import decoder_loss, summed_loss
from lmkiln.tasks.causal import count_targets_and_bytes, decoder_metrics, evenly_spaced_rows

_LONGEST_DEFAULT_ROW = 2048


def evaluate(place: str, corpus: Corpus, options: EvaluateOptions, reporter: Reporter) -> dict[str, float]:
    model, tokenizer = load(place, options.device, reporter)
    context = context_of(model.config)
    length = options.data.length or min(context, _LONGEST_DEFAULT_ROW)
    if length > context:
        raise InputError(f"--data.length {length} is longer than the model's context of {context}. Lower it.")
    store = stored(Recipe(corpus, tokenizer, CleanOptions(), HoldOut()), None, reporter)
    tokens = store.kept()
    if len(tokens) < 2:
        raise InputError(f"There is nothing to evaluate in {corpus.about}: {store.ledger.describe()}.")

    def batches() -> Iterator[Batch]:
        return evenly_spaced_rows(tokens, None if corpus.holds_tokens else tokenizer.end_id, tokenizer, length)

    reporter.phase("evaluating")
    objective, total, targets = decoder_loss(model, Setup()).eval(), 0.0, 0
    for batch in batches():
        total += summed_loss(objective, batch, reporter)
        targets += batch.targets
        reporter.progress(targets / len(tokens))
    size = store.ledger.bytes.kept or count_targets_and_bytes(batches(), tokenizer)[1]
    return {**decoder_metrics(total / targets, targets, size), "tokens": targets, "bytes": size}
