"""All that a report knows of one run, and which of its validation metrics it shows."""

from dataclasses import dataclass

from lmkiln.config.plan import Plan
from lmkiln.config.units import format_count, format_seconds
from lmkiln.runs.folder import RunFolder
from lmkiln.runs.report.history import History, Row, is_number, read_history
from lmkiln.tasks import TASKS
from lmkiln.util import own_code
from lmkiln.util.files import read_json

_BUILT_IN_SCORES = list(dict.fromkeys(name for spec in TASKS.values() for name in spec.scores))
# The loss has its own place, the perplexity says the same again, and the examples are only counted.
_NOT_SCORES = ("loss", "perplexity", "examples")
_TITLES = {
    "ndcg_at_10": "nDCG@10",
    "bleu": "BLEU",
    "chrf": "chrF",
    "sari": "SARI",
    "rouge_l": "ROUGE-L",
    "f1": "F1",
    "micro_f1": "Micro F1",
    "macro_f1": "Macro F1",
}


@dataclass(frozen=True)
class ReportedRun:
    name: str
    budget: str
    has_own_task: bool
    plan: Plan | None
    summary: Row  # It is empty until the run has finished.
    history: History

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> "ReportedRun":
        summary = read_json(folder.summary) if folder.is_finished() else {}
        options = folder.options()
        return cls(name, options.budget, own_code.is_own(options.task), folder.plan(), summary, read_history(folder))

    @property
    def state(self) -> str:
        return "finished" if self.summary else "not finished"

    @property
    def validations(self) -> list[Row]:
        return [row for row in self.history.notable_steps if "valid_loss" in row]

    def score_names(self) -> list[str]:
        """Returns the metrics to show beside the loss: those that built-in tasks declare, and all of a user's own."""
        names = list(_BUILT_IN_SCORES)
        prefix = "valid_" if self.has_own_task else "valid_acc_"  # The second is that of --questions.
        for row in [self.summary, *self.validations]:
            names += [key.removeprefix("valid_") for key in row if key.startswith(prefix)]
        return [name for name in dict.fromkeys(names) if name not in _NOT_SCORES]

    def figures(self) -> dict[str, str]:
        """Returns the headline numbers by their titles. A live run's scores are those of its latest validation."""
        scores = self.summary
        if not scores and self.validations:
            scores = self.validations[-1]
        figures = {}
        for name in ("loss", *self.score_names()):
            value = scores.get(f"valid_{name}")
            if is_number(value):
                figures[metric_title(name)] = f"{value:.4g}"
        last = self.history.last_step
        figures["Time"] = format_seconds(self.summary.get("train_seconds") or last.get("seconds", 0))
        figures["Tokens"] = format_count(last.get("tokens", 0))
        figures["Steps"] = f"{last.get('step', 0):,}"
        if self.plan:
            figures["Parameters"] = format_count(self.plan.model.parameters)
        return figures


def metric_title(name: str) -> str:
    """Returns a metric's title as plain text. A user's own gets a prefix, so that it can't be taken for "Time"."""
    words = name.replace("_", " ")
    if name in _BUILT_IN_SCORES:
        return _TITLES.get(name, words.capitalize())
    return f"Validation {words}"
