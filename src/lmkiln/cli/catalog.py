"""The table of commands. It imports no options, so that `lmkiln --help` and completing a command stay quick."""

import math
import pkgutil
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lmkiln.config.values import Options


@dataclass(frozen=True)
class Command:
    usage: str
    summary: str
    options_path: str = "lmkiln.config.values:Options"
    fewest_arguments: int = 0
    most_arguments: float = 0
    extra_flags: dict[str, str] = field(default_factory=dict)  # Parameters of the function that are not options.

    @property
    def options(self) -> type["Options"]:
        options: type[Options] = pkgutil.resolve_name(self.options_path)
        return options

    @property
    def takes_task(self) -> bool:
        return self.usage.startswith("TASK")


def _with_task(summary: str, **extra_flags: str) -> Command:
    extra_flags["config"] = "A TOML file with the same names. Flags win over it."
    return Command("TASK DATA...", summary, "lmkiln.tasks:AllOptions", 0, math.inf, extra_flags)


_OPTIONS = "lmkiln.config.commands"
COMMANDS = {
    "demo": Command("", "Train for a minute on Python's own documentation, offline.", f"{_OPTIONS}:DemoOptions"),
    "train": _with_task("Train a model. Its --help lists the tasks."),
    "resume": Command("RUN", "Go on with a run, or extend it.", f"{_OPTIONS}:ResumeOptions", 1, 1),
    "sweep": _with_task(
        "Train for each combination of values, as in --seed 0,1, and name the best.",
        by="The metric that decides which run is best. By default the task's main one.",
    ),
    "backtranslate": Command(
        "PAIRS...",
        "Train a translator on pairs and on text in the target language.",
        "lmkiln.tasks:BackTranslationOptions",
        0,
        math.inf,
    ),
    "generate": Command(
        "MODEL",
        "Continue, answer, translate or simplify text.",
        f"{_OPTIONS}:GenerateOptions",
        1,
        1,
        {"prompt": "The text to continue."},
    ),
    "predict": Command(
        "MODEL", "Give labels or scores, or fill masks.", f"{_OPTIONS}:PredictOptions", 1, 1, {"text": "One input."}
    ),
    "embed": Command(
        "MODEL", "Give each text a vector, for search.", f"{_OPTIONS}:EmbedOptions", 1, 1, {"text": "One input."}
    ),
    "evaluate": Command(
        "MODEL DATA...", "Score a model on data, or on a suite.", f"{_OPTIONS}:EvaluateOptions", 1, math.inf
    ),
    "score": Command("", "BLEU, chrF, ROUGE or SARI of a file of outputs.", f"{_OPTIONS}:ScoreOptions"),
    "serve": Command("MODEL", "Answer HTTP requests, with a page to try it on.", f"{_OPTIONS}:ServeOptions", 1, 1),
    "export": Command("MODEL", "Write a model for another runtime, or the Hub.", f"{_OPTIONS}:ExportOptions", 1, 1),
    "report": Command("RUN...", "Write a page on a run, or compare several.", f"{_OPTIONS}:ReportOptions", 1, math.inf),
    "status": Command("RUN", "How far a run has come, and its Slurm job.", fewest_arguments=1, most_arguments=1),
    "mine": Command("DATA...", "Find paraphrase pairs in plain text.", f"{_OPTIONS}:MineOptions", 1, math.inf),
    "records": Command("DATA...", "Print each record as it is read.", f"{_OPTIONS}:RecordsOptions", 1, math.inf),
    "prepare": _with_task("Fill the cache for a train command."),
    "batches": Command("RUN", "Print the rows that a run trained on.", f"{_OPTIONS}:BatchesOptions", 1, 1),
    "doctor": Command("", "Try this machine's devices, compiler, memory and disk."),
    "cache": Command("[clear [ENTRY...]]", "List or clear prepared data.", most_arguments=math.inf),
}


def overview() -> str:
    """Returns the page that `lmkiln --help` prints."""
    lines = ["lmkiln turns raw text and a budget into a trained language model.", "", "Usage: lmkiln COMMAND", ""]
    for name, command in COMMANDS.items():
        lines.append(f"  {name + ' ' + command.usage:<28}{command.summary}")
    lines.append("\nEach command has its own --help, and --completion SHELL prints a completion script.")
    lines.append("Start with: lmkiln demo")
    return "\n".join(lines)
