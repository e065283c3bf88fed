"""Combinations of training options that can't work, refused before any work starts."""

from pathlib import Path

from lmkiln.config.limits import MAX_VOCABULARY
from lmkiln.config.loader import flatten, keys_naming
from lmkiln.config.options import TrainOptions
from lmkiln.config.values import TRAINED_TOKENIZERS
from lmkiln.util.errors import InputError, require_extra

SMALLEST_VOCABULARY = 257  # Every byte, and the end of a document.


def check_train_options(options: TrainOptions) -> None:
    """Raises for the first combination of options that can't work, or extra that is missing.

    Each `_check` function returns its problem in words, or None.
    """
    checks = (
        _check_out,
        _check_data,
        _check_tokenizer,
        _check_shape,
        _check_batch,
        _check_optimizer,
        _check_lora,
        _check_launcher,
    )
    for check in checks:
        if problem := check(options):
            raise InputError(problem)
    if options.lora.rank:
        require_extra("peft", "lora", "--lora.rank")
    if options.lora.bits == 4 and not options.plan_for:
        require_extra("bitsandbytes", "qlora", "--lora.bits 4")
    for tracker in options.track:
        require_extra(tracker, tracker, f"--track {tracker}")
    if options.launcher == "slurm":
        require_extra("submitit", "slurm", "--launcher slurm")
    elif options.device == "xla":
        require_extra("torch_xla", "xla", "--device xla")


def _check_out(options: TrainOptions) -> str | None:
    folder = str(Path(options.out or "runs").expanduser().absolute())
    if folder.encode(errors="ignore").decode() != folder:
        return f"The path {folder} is not UTF-8, so no library could load a model from there. Give another --out."
    return None


def _check_launcher(options: TrainOptions) -> str | None:
    if options.plan_for and (not options.dry_run or options.launcher == "slurm" or options.processes):
        return "--plan-for only prints a plan. Give it with --dry-run, and without --processes or --launcher slurm."
    if options.slurm.model_dump(exclude_defaults=True) and options.launcher != "slurm":
        return "The --slurm options need --launcher slurm."
    is_several = (options.processes or 1) > 1 or options.slurm.nodes > 1
    if is_several and options.launcher == "inline":
        return "--launcher inline is the calling process alone. Leave out one of it and --processes."
    if is_several and options.device not in ("auto", "cpu", "cuda"):
        advice = "For a GPU each, give --device cuda."
        if options.device == "xla":
            advice = "One process uses all of its cores."
        return f"--device {options.device} can't be shared by several processes. {advice}"
    return None


def _check_lora(options: TrainOptions) -> str | None:
    if options.lora.model_dump(exclude_defaults=True) and not options.lora.rank:
        return "The --lora options need --lora.rank, such as --lora.rank 16."
    if options.lora.rank and not options.base:
        return "LoRA adapts a trained model. Name one with --base, or leave out --lora.rank."
    return None


def _check_data(options: TrainOptions) -> str | None:
    data = options.data
    clean = options.clean
    given = flatten(type(options), options.model_dump())
    if not any(given[key] for key in keys_naming(type(options), "data")):
        return f"No data was given. Name files or folders: lmkiln train {options.task} books/"
    if data.weights and len(data.weights) != len(data.sources):
        return (
            f"--data.weights has {len(data.weights)} weights for {len(data.sources)} sources. "
            "Give one for each source, in the same order."
        )
    if data.stream and clean.duplicates != "keep":
        return (
            "--clean.duplicates has to remember every record, which a stream's bounded disk use rules out. "
            "Leave out one of it and --data.stream."
        )
    if clean.min_length and clean.max_length and clean.min_length > clean.max_length:
        return f"--clean.min-length {clean.min_length} is above --clean.max-length {clean.max_length}."
    return None


def _check_tokenizer(options: TrainOptions) -> str | None:
    if options.base and options.tokenizer in TRAINED_TOKENIZERS:
        return f"--tokenizer {options.tokenizer} trains a new tokenizer, but --base needs its own. Leave out one."
    if options.teacher and options.tokenizer in TRAINED_TOKENIZERS:
        return "A student needs the tokenizer of its --teacher. Leave out --tokenizer."
    other = options.source_of_tokenizer
    if (options.vocab_size or options.lowercase) and options.named_tokenizer:
        option = "--vocab-size sizes" if options.vocab_size else "--lowercase is for"
        return f"{option} a new tokenizer, but {other} brings its own. Leave out one of them."
    if options.vocab_for and (options.vocab_size or options.named_tokenizer):
        if options.vocab_size:
            other = "--vocab-size"
        return f"--vocab-for chooses a new vocabulary's size, but {other} has settled it. Leave out one of them."
    if options.vocab_size and not SMALLEST_VOCABULARY <= options.vocab_size <= MAX_VOCABULARY:
        return (
            f"--vocab-size {options.vocab_size} is out of range. A lossless vocabulary needs at least "
            f"{SMALLEST_VOCABULARY} tokens (every byte, and an end token), and the most is {MAX_VOCABULARY}."
        )
    if "vocab_size" in options.model.set:
        return "--model.set vocab_size: the size comes from the tokenizer. Use --vocab-size."
    return None


def _check_shape(options: TrainOptions) -> str | None:
    model = options.model
    shape = [name for name in ("arch", "size", "layers", "width", "heads") if getattr(model, name)]
    if options.base and shape:
        return f"--model.{shape[0]} can't change the shape of --base {options.base}. Leave out one of them."
    if options.freeze and not options.base:
        return "--freeze keeps layers of a trained model as they are. Name one with --base, or leave out --freeze."
    if (model.keep_layers or model.keep_decoder_layers) and (options.lora.rank or not options.base):
        return "--model.keep-layers makes a smaller model of --base. Name one, and leave out --lora.rank."
    if options.teacher_weight != TrainOptions.model_fields["teacher_weight"].default and not options.teacher:
        return "--teacher-weight needs a --teacher."
    if model.size and model.layers and model.width:
        return "--model.size has nothing to choose once --model.layers and --model.width are given. Drop it."
    if model.width and model.width % (2 * (model.heads or 1)):
        unit = 2 * (model.heads or 1)
        return (
            f"--model.width {model.width} doesn't split into {model.heads or 'any number of'} heads of an even "
            f"size. The nearest width that does is {max(unit, round(model.width / unit) * unit)}; "
            "or change --model.heads."
        )
    return None


def _check_batch(options: TrainOptions) -> str | None:
    length = options.data.length
    batch = options.batch_tokens
    context = options.model.context
    if min(length or 2, context or 2, batch or 2) < 2:
        return "A row needs at least 2 tokens. Raise --data.length, --model.context or --batch-tokens."
    if length and context and length > context:
        return f"--data.length {length} is longer than --model.context {context}. Lower one or raise the other."
    if options.batch_ramp and batch:
        return "--batch-tokens holds for the whole run, and --batch-ramp changes the batch. Leave out one of them."
    if options.batch_ramp and options.batch_ramp[0] > options.batch_ramp[1]:
        return "--batch-ramp takes the first batch, then the larger last one, such as --batch-ramp 4096 262144."
    return None


def _check_optimizer(options: TrainOptions) -> str | None:
    if options.optimizer.lr and options.optimizer.name == "muon":
        return "--optimizer.lr is plain AdamW's rate. For Muon, give --optimizer.matrix-lr."
    return None
