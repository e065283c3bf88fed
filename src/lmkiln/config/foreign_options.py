"""Other trainers' option names, and what to give here instead."""

_ANSWERS = {
    "--batch-tokens, the tokens in a whole step over all devices": (
        "max-sentences max-tokens batch-size per-device-train-batch-size per-gpu-train-batch-size train-batch-size "
        "total-batch-size batch-size-indicates-lines train.batch-size device-batch-size"
    ),
    "--batch-tokens for the whole step; accumulation follows from memory, or from --micro-batch-tokens": (
        "update-freq gradient-accumulation-steps multistep-optimizer-steps impl.microbatch-size grad-accum"
    ),
    "--data.length": (
        "block-size max-seq-length max-seq-len max-length max-source-length max-target-length tokens-per-sample "
        "sequence-length seq-length data.seq-length max-source-positions max-target-positions hard-truncate-length"
    ),
    "--budget, as in 3epochs or 2000steps": (
        "num-train-epochs max-epoch epochs max-steps max-update max-iters num-batches num-iterations train.steps"
    ),
    "--optimizer.lr, which selects AdamW; or nothing, for Muon at a derived rate": "learning-rate train.optim.lr",
    "--optimizer.betas": "adam-betas adam-beta1 adam-beta2 beta1 beta2",
    "--optimizer.clip": "max-grad-norm clip-norm grad-clip max-gradient-clip-value",
    "--optimizer.name": "optim optimizer",
    "--schedule.warmup, as in 100steps or 0.05": "warmup-steps warmup-updates warmup-ratio warmup-iters",
    "--schedule.name": "lr-scheduler lr-scheduler-type train.scheduler",
    "--out": "output-dir save-dir out-dir model-path",
    "another --out; the same one resumes its run": "overwrite-output-dir",
    "the same command again, or `lmkiln resume RUN`": "resume-from-checkpoint restore-file resume",
    "--base": "model-name-or-path pretrained-model init-from finetune-from-model use-official-pretrained",
    "--model.arch": "model-type config-name",
    "--model.layers": "n-layer num-layers num-hidden-layers encoder-layers decoder-layers depth",
    "--model.width": "n-embd d-model hidden-size encoder-embed-dim decoder-embed-dim",
    "--model.heads": "n-head num-heads encoder-attention-heads decoder-attention-heads",
    "--model.set KEY=VALUE": "config-overrides",
    "--tokenizer": "tokenizer-name tokenizer-name-or-path bpe sentencepiece-model",
    "the files themselves, after the task": "train-file data-dir dataset input-bin mono-src trainpref",
    "the data set as hf://datasets/OWNER/NAME, after the task": "dataset-name",
    "--data.config": "dataset-config-name",
    "--data.limit": "max-train-samples",
    "--data.stream": "streaming",
    "--data.documents line": "line-by-line",
    "--data.column": "text-column text-column-name summary-column",
    "--valid": "validation-file valid-subset input-val-bin validpref",
    "--source": "train-src",
    "--target": "train-tgt",
    "--valid-source": "dev-src",
    "--valid-target": "dev-tgt",
    "--source-language": "source-lang train-slang slang",
    "--target-language": "target-lang train-tlang tlang forced-bos-token",
    "--prefix": "source-prefix",
    "--mask.rate": "mlm-probability mask-prob",
    "--label-smoothing": "label-smoothing-factor",
    "--precision bf16": "bf16 fp16 dtype mixed-precision",
    "--compile": "torch-compile",
    "--processes": "nproc-per-node distributed-world-size num-processes ngpus",
    "--parallel": "fsdp ddp-backend deepspeed zero-stage",
    "--checkpoint-every": "save-steps save-interval save-interval-updates save-every save-strategy",
    "--keep-checkpoints": "save-total-limit keep-last-epochs keep-interval-updates",
    "--evaluate-every": "eval-steps eval-interval eval-every eval-strategy evaluation-strategy "
    "validate-interval val-loss-every",
    "--track": "report-to tensorboard-logdir wandb-project wandb-log",
    "--beams": "beam num-beams beam-size",
    "--length-penalty": "lenpen",
    "--n-best": "nbest num-return-sequences",
    "--no-repeat-ngram": "no-repeat-ngram-size",
    "--teacher": "distillation parent-pretrained-model",
    "--teacher-weight": "distillation-loss-weight",
    "--model.keep-layers": "remap-encoder",
    "--model.keep-decoder-layers": "remap-decoder",
    "--freeze encoder": "freeze-encoder",
    "--freeze decoder": "freeze-decoder",
    "--freeze embeddings": "freeze-embeddings freeze-embeds",
    "--data.subword-sampling 0.1": "tokenization-sampling",
    "--control.length": "len-ratio",
    "--control.levenshtein": "lev-sim",
    "--control.depth": "tree-depth",
    "nothing: lmkiln sees to it": (
        "do-train do-eval gradient-checkpointing num-workers dataloader-num-workers preprocessing-num-workers "
        "logging-steps log-interval group-by-length shard-files per-device-eval-batch-size predict-with-generate"
    ),
}
_BY_NAME = {name: answer for answer, names in _ANSWERS.items() for name in names.split()}


def instead_of(name: str) -> str:
    """Returns advice for another trainer's option, as a sentence with a leading space, or "" for any other name."""
    answer = _BY_NAME.get(name.lstrip("-").replace("_", "-"))
    return f" Here, give {answer}." if answer else ""
