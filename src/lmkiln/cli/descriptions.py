"""Puts a command's result into words, for when --json is not given."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lmkiln.cli.sections import describe_section
from lmkiln.config.loader import flag
from lmkiln.config.units import format_bytes, format_count, format_seconds
from lmkiln.runs.comparison import setting_text
from lmkiln.tasks import DEFAULT_TASK, TASKS
from lmkiln.util.quoting import quoted

Result = dict[str, Any]


def describe(command: str, result: Result) -> str:
    """Returns the text to print for what the command's public function returned."""
    return _DESCRIBERS[command](result)


def _number(value: Any) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.4f}"
    return str(value)


def _metrics_of(result: Result, prefix: str) -> str:
    names = [name for name in result if name.startswith(prefix) and not name.endswith("perplexity")]
    return ", ".join(f"{name.removeprefix(prefix).replace('_', ' ')} {_number(result[name])}" for name in names)


def _describe_run(result: Result) -> str:
    if "script" in result:
        return str(result["script"])
    if "job" in result:
        follow = f"To follow it: lmkiln status {quoted(result['run'])}"
        return f"Job {result['job']} is {result['job_state']}. Its log: {result['log']}\n{follow}"
    if "plan" in result and "loss" not in result:
        return "Dry run: the plan rests on estimates, and no step was taken. No run was written."
    if "plan" in result:
        loss = _number(result["loss"])
        return f"Dry run: one step on {result['tokens']:,} tokens gave a loss of {loss}. No run was written."
    return _describe_finished_run(result)


def _describe_finished_run(result: Result) -> str:
    tokens = format_count(result["tokens"])
    lines = [f"Trained on {tokens} tokens in {result['steps']:,} steps and {format_seconds(result['train_seconds'])}."]
    if "initial_valid_loss" in result:
        lines.append(f"Before: {_metrics_of(result, 'initial_valid_')}.")
    lines.append(f"Validation {_metrics_of(result, 'valid_')}{_which_weights(result)}.")
    if result.get("diverged"):
        lines.append("Training has diverged.")
    if result.get("worse_than_start"):
        lines.append("The model is no better than it was at the start.")
    if result["sample"]:
        lines.append("\nSample:")
        lines += [f"  {line}" for line in result["sample"].split("\n")]
    lines.append(f"\nReport: {Path(result['run']) / 'report.html'}")
    lines.append(f"Try it: lmkiln {_next_command(result)}")
    return "\n".join(lines)


def _which_weights(result: Result) -> str:
    """Says which weights were kept, unless they are the last step's."""
    step = result["best_step"]
    if step is None:
        return " (an average of weights)"
    if step != result["steps"]:
        return f" (the best model, of step {step:,})"
    return ""


def _next_command(result: Result) -> str:
    if "code" in result:  # Only a user's own task can read its records.
        return f"evaluate {quoted(result['run'])} DATA --code {quoted(result['code'])}"
    return TASKS.get(result["task"], TASKS[DEFAULT_TASK]).next_command.format(quoted(result["run"]))


def _describe_demo(result: Result) -> str:
    return f"{_describe_run(result)}\nThen, on your own text: lmkiln train {DEFAULT_TASK} FOLDER --budget 10min"


def _describe_scores(result: Result) -> str:
    if "tasks" not in result:
        figures = "\n".join(f"{name:<15} {_number(value)}" for name, value in result.items() if name != "sections")
        return "\n\n".join([figures, *map(describe_section, result.get("sections", []))])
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
    size = format_bytes(result["bytes"])
    if "url" in result:
        return f"Uploaded {size} to {result['url']}, which is {'private' if result['private'] else 'public'}."
    lines = [f"Wrote {result['out']} ({result['quantize']}, {size}), and checked it."]
    if "modelfile" in result:
        lines.append(f"For Ollama: ollama create NAME -f {quoted(result['modelfile'])}")
    return "\n".join(lines)


def _describe_comparison(result: Result) -> str:
    """Gives a table of several runs, the best of them, and the page."""
    parts = []
    runs = result["runs"]
    if len(runs) > 1:
        metrics = list(dict.fromkeys([result["by"] or "loss", "loss"]))
        columns = ["run", *map(flag, runs[0]["settings"]), *metrics, "state"]
        rows = [
            [Path(run["run"]).name, *map(setting_text, run["settings"].values())]
            + [run["scores"].get(name, "") for name in metrics]
            + [run["state"]]
            for run in runs
        ]
        parts.append(describe_section({"title": "Runs", "columns": columns, "rows": rows}) + "\n")
        if result["best"]:
            parts.append(f"Best by {result['by']}: {result['best']}")
    return "\n".join([*parts, f"Wrote {result.get('report', result['out'])}"])


def _describe_status(result: Result) -> str:
    lines = [f"{result['run']} is {result['state']}, with a budget of {result['budget']}."]
    if "step" in result:
        used = f"{format_count(result['tokens'])} tokens, {format_seconds(result['seconds'])}"
        lines.append(f"Step {result['step']:,}: {used}, loss {_number(result.get('loss'))}.")
    if "job" in result:
        lines.append(f"Job {result['job']}: {result['job_state']}. Its log is {result['log']}")
        lines.append(result.get("output", ""))
    return "\n".join(lines).rstrip()


def _describe_doctor(result: Result) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    lines = [result["platform"], versions, ""]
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
    lines = []
    for entry in entries:
        remark = "" if entry["complete"] else " (unfinished)"
        lines.append(f"{entry['name']:<32}{format_bytes(entry['bytes']):>10}  {entry['about']}{remark}")
    return "\n".join([*lines, total])


_DESCRIBERS: dict[str, Callable[[Result], str]] = {
    "train": _describe_run,
    "resume": _describe_run,
    "backtranslate": _describe_run,
    "demo": _describe_demo,
    "prepare": _describe_prepared,
    "evaluate": _describe_scores,
    "score": _describe_scores,
    "mine": _describe_mined,
    "export": _describe_export,
    "report": _describe_comparison,
    "sweep": _describe_comparison,
    "status": _describe_status,
    "doctor": _describe_doctor,
    "cache": _describe_cache,
}
