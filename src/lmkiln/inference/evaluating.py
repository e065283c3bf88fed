"""A model's metrics on all of some data, in bounded memory."""

from functools import partial

from lmkiln.config.commands import EvaluateOptions
from lmkiln.config.options import CleanOptions
from lmkiln.config.plan import Setup
from lmkiln.data.chat_format import ChatFormat, template_of
from lmkiln.data.corpus import Corpus
from lmkiln.data.example_store import ExampleRecipe, Replies
from lmkiln.data.grouping import spaced_batches
from lmkiln.data.holding_out import HoldOut
from lmkiln.data.labels import Labels
from lmkiln.data.parallel import PartFinder
from lmkiln.data.prepared_examples import row_sizes
from lmkiln.data.reading.conversations import holds_conversations
from lmkiln.data.records import Conversations, LabelledRecords
from lmkiln.data.rows import TokenBlocks
from lmkiln.data.sharding import Recipe
from lmkiln.data.store import stored
from lmkiln.data.tokenizer import TextTokenizer
from lmkiln.errors import InputError
from lmkiln.events import Reporter
from lmkiln.inference.choosing import choose_endings, is_multiple_choice
from lmkiln.inference.converting import evaluate_pairs
from lmkiln.inference.loading import load, role_at
from lmkiln.models.building import Model
from lmkiln.models.classifier_loss import ClassifierLoss
from lmkiln.models.configs import Config, context_of
from lmkiln.models.decoder_loss import decoder_loss
from lmkiln.models.encoder_loss import encoder_loss
from lmkiln.models.objective import assess
from lmkiln.tasks import classify
from lmkiln.tasks.base import Metrics
from lmkiln.tasks.causal import decoder_metrics
from lmkiln.tasks.chat import reply_metrics
from lmkiln.tasks.masked import fixed_masks, masked_metrics

_LONGEST_DEFAULT_ROW = {"decoder": 2048, "encoder": 512, "classifier": classify.LONGEST_DEFAULT_ROW}


def evaluate(place: str, corpus: Corpus, options: EvaluateOptions, reporter: Reporter) -> Metrics:
    role = role_at(place)
    if role == "seq2seq":
        languages = options.source_language, options.target_language
        return evaluate_pairs(
            place, PartFinder(options.data, languages, reporter).tables(corpus.sources), options, reporter
        )
    model, tokenizer = load(place, role, options.device, reporter)
    context = context_of(model.config)
    length = options.data.length or min(context, _LONGEST_DEFAULT_ROW[role])
    if length > context:
        raise InputError(f"--data.length {length} is longer than the model's context of {context}. Lower it.")
    if role == "classifier":
        return _on_labels(
            model, tokenizer, LabelledRecords(corpus, options.data.label, True, columns_of(model.config)), length
        )
    if role == "decoder" and is_multiple_choice(corpus):
        return choose_endings(model, tokenizer, corpus, length)
    if (
        role == "decoder"
        and template_of(tokenizer.folder)
        and holds_conversations(corpus.files[0], corpus.options, reporter)
    ):
        return _on_replies(model, tokenizer, corpus, length)

    store = stored(Recipe(corpus, tokenizer, CleanOptions(), HoldOut(), reopen=role == "encoder"), None, reporter)
    tokens, separator = store.kept(), None if corpus.holds_tokens else tokenizer.end_id
    if len(tokens) < 2:
        raise InputError(f"There is nothing to evaluate in {corpus.about}: {store.ledger.describe()}.")
    reporter.phase("evaluating")
    if role == "encoder":
        batches = fixed_masks(tokens, separator, tokenizer, length)
        metrics, masks = masked_metrics(partial(assess, encoder_loss(model, Setup()), reporter), batches)
        return {**metrics, "masks": masks}
    scorer, blocks = partial(assess, decoder_loss(model, Setup()), reporter), TokenBlocks(tokens, length, separator)
    metrics, targets, size = decoder_metrics(scorer, blocks, tokenizer, size=store.ledger.bytes.kept)
    return {**metrics, "tokens": targets, "bytes": size}


def _on_replies(model: Model, tokenizer: TextTokenizer, corpus: Corpus, length: int) -> Metrics:
    replies, reporter = Replies(ChatFormat(tokenizer), length), corpus.reporter
    store = ExampleRecipe(Conversations(corpus), tokenizer, CleanOptions(), replies=replies).stored(reporter)
    if not len(examples := store.examples()):
        raise InputError(f"There is nothing to evaluate in {corpus.about}: {store.ledger.describe()}.")
    if store.ledger.dropped:
        reporter.notice(f"Not every conversation is scored: {store.ledger.describe()}.")
    reporter.phase("evaluating")
    parts = (list(examples.texts(x)) for x in spaced_batches(examples, None, partial(row_sizes, 0, length), 2048))
    scorer = partial(assess, decoder_loss(model, Setup()), reporter)
    return reply_metrics(scorer, parts, length) | {"examples": len(examples)}


def labels_of(config: Config) -> Labels:
    if config.problem_type == "multi_label_classification":
        raise InputError("This model gives a text several labels at once. lmkiln handles one label or one score.")
    return Labels(tuple(config.id2label[number] for number in range(config.num_labels) if config.num_labels > 1))


def columns_of(config: Config) -> list[str]:
    """Those that the model was trained on, if lmkiln trained it."""
    return list(getattr(config, "text_columns", ()))


def _on_labels(model: Model, tokenizer: TextTokenizer, records: LabelledRecords, length: int) -> Metrics:
    labels, reporter = labels_of(model.config), records.corpus.reporter
    store = ExampleRecipe(records, tokenizer, CleanOptions(), labels=labels).stored(reporter)
    examples, template = store.examples(), classify.template_for(tokenizer, len(records.columns()[0]))
    if not len(examples):
        raise InputError(f"There is nothing to evaluate in {records.corpus.about}: {store.ledger.describe()}.")
    if store.ledger.dropped:
        reporter.notice(f"Not every row is scored: {store.ledger.describe()}.")
    reporter.phase("evaluating")
    batches = (
        classify.labelled_batch(
            list(examples.texts(entries)), classify.typed_labels(entries["label"], labels), template, tokenizer, length
        )
        for entries in spaced_batches(examples, None, partial(row_sizes, template.size, length), 2048)
    )
    return classify.classifier_metrics(partial(assess, ClassifierLoss(model, Setup()), reporter), batches)
