"""A task together with its prepared data. This is all that training knows of a task."""

from dataclasses import replace
from typing import TYPE_CHECKING

from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Plan
from lmkiln.data.preparing.preparation import Preparation
from lmkiln.tasks.base import BaseTask, Metrics
from lmkiln.tasks.batch_source import Divided, EvalStep, undivided
from lmkiln.tasks.questions.reader import question_sets
from lmkiln.tasks.spec import TaskSpec
from lmkiln.tasks.wrong_task import WrongTask

if TYPE_CHECKING:
    from lmkiln.models.builder import Model
    from lmkiln.models.forward.distillation import Teacher
    from lmkiln.tasks.trained_model import Loaded


class PreparedTask:
    """`batches` gives the data, and `recipe` the model."""

    def __init__(self, spec: TaskSpec, preparation: Preparation, asked: TrainOptions | None = None) -> None:
        self.spec = spec
        self.options = preparation.options
        self.asked = asked or self.options  # As the user gave them, before any base model was converted.
        self.reporter = preparation.reporter
        self._preparation = preparation
        self._divided: Divided = undivided
        self._teacher: Loaded | None = None
        self._question_sets = question_sets(self.options.questions, self.reporter)
        self._task = spec.task(self)
        self.recipe = spec.recipe(self._task, self.batches)

    def attach(self, task: BaseTask) -> None:
        """The task calls this as it is constructed, so that a user's own `__init__` can go on to use the tokenizer."""
        self.batches = self.spec.batches(task)
        wrong_task = WrongTask(self.spec)
        preparation = self._preparation
        if not preparation.known:  # A run that has begun can always go on.
            preparation = replace(preparation, on_found=wrong_task.refuse_others_data)
        with wrong_task.explaining():
            self.batches.prepare(preparation)
        self.data = task.data = self.batches.data

    def validate(self, eval_step: EvalStep, model: "Model", plan: Plan, step_length: int) -> Metrics:
        """Returns the loss and the task's other metrics, on the same sample each time."""
        length = self.batches.validation_length(plan, step_length)
        metrics, _ = self.batches.evaluate(model, eval_step, length, plan.validation.tokens)
        return metrics | self.question_metrics(model)

    def divide_work(self, divided: Divided) -> None:
        """Tells validation how the ranks share what it does with the model itself."""
        self._divided = divided
        self.recipe.divide_work(divided)

    def question_metrics(self, model: "Model", every: int = 1) -> Metrics:
        """Returns the scores on --questions, or to time that, on one question in `every`."""
        if not self._question_sets:
            return {}
        from lmkiln.tasks.questions.scores import validation_scores

        sets = {name: questions[::every] for name, questions in self._question_sets.items()}
        return validation_scores(model, self.data.tokenizer, self.spec.kind, sets, self._divided, self.reporter)

    def teacher(self, plan: Plan) -> "Teacher | None":
        from lmkiln.tasks.teacher import load_teacher, teacher_for

        if not self.options.teacher:
            return None
        self._teacher = self._teacher or load_teacher(self.recipe)
        return teacher_for(self.recipe, self._teacher, plan)

    def sample(self, model: "Model") -> str:
        return self._task.sample(model)
