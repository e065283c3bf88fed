"""Calls the public function and prints its result on standard output."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lmkiln import api
from lmkiln.api.display import printable
from lmkiln.api.inference import result_line, stream_generated, stream_predicted
from lmkiln.api.inspection import record_pieces
from lmkiln.cli.conversation import converse
from lmkiln.cli.parser import Invocation
from lmkiln.config.units import format_bytes, format_count, format_seconds
from lmkiln.distributed.ranks import launched_rank_info
from lmkiln.supervisor.commands import quoted
from lmkiln.tasks import DEFAULT_TASK, TASKS
from lmkiln.util.errors import InputError

Result = dict[str, Any]


def run(call: Invocation) -> int:
    if call.command in _STREAMED:
        _STREAMED[call.command](call)
        return 0
    result = getattr(api, call.command)(*call.arguments, **call.options)
    if not (call.command in ("train", "resume", "prepare") and (rank_info := launched_rank_info()) and rank_info.rank):
        print(json.dumps(result) if call.json else printable(_DESCRIBED[call.command](result)))
    return 0 if result.get("ok", True) else 1


def _generate(call: Invocation) -> None:
    options = dict(call.options)
    prompt = options.pop("prompt", None)
    if prompt is None and "input" not in options:
        if sys.stdin.isatty():
            converse(call.arguments[0], options)
            return
        options["input"] = "-"
    outputs = stream_generated(call.arguments[0], prompt, options)
    if call.json:
        texts = list(outputs)
        print(json.dumps({"text": texts[0]} if prompt is not None and texts else {"texts": texts}))
        return
    for text in outputs:
        shown = text if prompt is not None and isinstance(text, str) else result_line(text)
        print(printable(shown) if sys.stdout.isatty() else shown, flush=True)


def _predict(call: Invocation) -> None:
    options = dict(call.options)
    text = options.pop("text", None)
    if text is None and "input" not in options:
        if sys.stdin.isatty():
            raise InputError('Give an input: --text "A fine film", or --input FILE, or lines on standard input.')
        options["input"] = "-"
    results = stream_predicted(call.arguments[0], None if text is None else [text], options)
    if call.json:
        print(json.dumps({"predictions": list(results)}))
        return
    for line in map(result_line, results):
        print(printable(line) if sys.stdout.isatty() else line)


def _records(call: Invocation) -> None:
    """Piece by piece, so that a record of any size passes through."""
    opening = '{"text": "'
    for text, last in record_pieces(call.arguments, call.options):
        sys.stdout.write(opening + json.dumps(text)[1:-1] + ('"}\n' if last else ""))
        opening = '{"text": "' if last else ""


def _batches(call: Invocation) -> None:
    for row in api.batches(call.arguments[0], **call.options):
        print(json.dumps(row))


def _number(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}" if isinstance(value, float) else str(value)


def _metrics_of(result: Result, prefix: str) -> str:
    names = [name for name in result if name.startswith(prefix) and not name.endswith("perplexity")]
    return ", ".join(f"{name.removeprefix(prefix).replace('_', ' ')} {_number(result[name])}" for name in names)


def _describe_run(result: Result) -> str:
    if "script" in result:
        return str(result["script"])
    if "job" in result:
        follow = f"To follow it: lmkiln status {quoted(result['run'])}"
        return f"Job {result['job']} is {result['job_state']}. Its log: {result['log']}\n{follow}"
    if "plan" in result:
        loss = _number(result["loss"])
        return f"Dry run: one step on {result['tokens']:,} tokens gave a loss of {loss}. No run was written."
    step = result["best_step"]
    kept = (
        " (an average of weights)"
        if step is None
        else f" (the best model, of step {step:,})" * (step != result["steps"])
    )
    before = f"Before: {_metrics_of(result, 'initial_valid_')}.\n" if "initial_valid_loss" in result else ""
    warning = "Training has diverged.\n" if result.get("diverged") else ""
    warning += "The model is no better than it was at the start.\n" if result.get("worse_than_start") else ""
    sample = "\n".join(f"  {line}" for line in result["sample"].split("\n"))
    return (
        f"Trained on {format_count(result['tokens'])} tokens in {result['steps']:,} steps and "
        f"{format_seconds(result['train_seconds'])}.\n"
        f"{before}Validation {_metrics_of(result, 'valid_')}{kept}.\n{warning}\n"
        f"Sample:\n{sample}\n\n"
        f"Report: {Path(result['run']) / 'report.html'}\n"
        f"Try it: lmkiln {_next_command(result)}"
    )


def _next_command(result: Result) -> str:
    if "code" in result:  # Only a user's own task can read its records.
        return f"evaluate {quoted(result['run'])} DATA --code {quoted(result['code'])}"
    return TASKS.get(result["task"], TASKS[DEFAULT_TASK]).next_command.format(quoted(result["run"]))


def _describe_demo(result: Result) -> str:
    return f"{_describe_run(result)}\nThen, on your own text: lmkiln train causal FOLDER --budget 10min"


def _describe_scores(result: Result) -> str:
    if "tasks" not in result:
        return "\n".join(f"{name:<16}{_number(value)}" for name, value in result.items())
    rows = [f"{name:<9}{100 * task['score']:>6.1f}  {task['metric']}" for name, task in result["tasks"].items()]
    return "\n".join([f"{'task':<9}{'score':>6}  metric", *rows, f"{'average':<9}{100 * result['average']:>6.1f}"])


def _describe_prepared(result: Result) -> str:
    return f"Prepared {result['tokens']:,} tokens, with a vocabulary of {result['vocab_size']:,}."


def _describe_mined(result: Result) -> str:
    def counted(counts: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items()) or "none"

    language = f" --language {result['language']}" if result["language"] else ""
    return (
        f"Passages: {counted(result['passages'])}.\nNear neighbours rejected: {counted(result['rejected'])}.\n"
        f"Found {result['pairs']:,} pairs. Next: lmkiln train simplify {quoted(result['out'])}{language}"
    )


def _describe_export(result: Result) -> str:
    return f"Wrote {result['out']} ({result['quantize']}, {format_bytes(result['bytes'])}), and checked it."


def _describe_status(result: Result) -> str:
    lines = [f"{result['run']} is {result['state']}, with a budget of {result['budget']}."]
    if "step" in result:
        used = f"{format_count(result['tokens'])} tokens, {format_seconds(result['seconds'])}"
        lines.append(f"Step {result['step']:,}: {used}, loss {_number(result.get('loss'))}.")
    if "job" in result:
        lines += [f"Job {result['job']}: {result['job_state']}. Its log is {result['log']}", result.get("output", "")]
    return "\n".join(lines).rstrip()


def _describe_doctor(result: Result) -> str:
    lines = [
        result["platform"],
        ", ".join(f"{name} {version}" for name, version in result["versions"].items()),
        "",
    ]
    for check in result["checks"]:
        lines.append(f"{check['status']:<9}{check['name']:<12}{check['detail']}")
        if check["remedy"]:
            lines.append(f"{'':<21}{check['remedy']}")
    return "\n".join(lines)


def _describe_cache(result: Result) -> str:
    entries = result["cleared" if "cleared" in result else "entries"]
    total = f"{len(entries)} entries, {format_bytes(sum(entry['bytes'] for entry in entries))}, in {result['folder']}"
    if "cleared" in result:
        return f"Cleared {total}"
    lines = (
        f"{entry['name']:<32}{format_bytes(entry['bytes']):>10}  {entry['about']}"
        + ("" if entry["complete"] else " (unfinished)")
        for entry in entries
    )
    return "\n".join([*lines, total])


_STREAMED: dict[str, Callable[[Invocation], None]] = {
    "generate": _generate,
    "predict": _predict,
    "records": _records,
    "batches": _batches,
}
_DESCRIBED: dict[str, Callable[[Result], str]] = {
    "train": _describe_run,
    "resume": _describe_run,
    "demo": _describe_demo,
    "prepare": _describe_prepared,
    "evaluate": _describe_scores,
    "score": _describe_scores,
    "mine": _describe_mined,
    "export": _describe_export,
    "report": lambda result: f"Wrote {result['out']}",
    "status": _describe_status,
    "doctor": _describe_doctor,
    "cache": _describe_cache,
}
