"""Loads the model of --teacher, and checks that a run's student can learn from it."""

from typing import TYPE_CHECKING

from lmkiln.config.plan import Plan
from lmkiln.hub.names import locate
from lmkiln.models.configs import context_of
from lmkiln.models.forward.distillation import Teacher
from lmkiln.tasks.trained_model import Loaded, load
from lmkiln.util.errors import InputError

if TYPE_CHECKING:
    from lmkiln.tasks.recipe import Recipe


def load_teacher(recipe: "Recipe") -> Loaded:
    """Returns the model on the CPU. It must read the same ids as the student, since it is given the same batches."""
    name = str(recipe.options.teacher)
    loaded = load(locate(name, "model"), recipe.kind, "cpu", recipe.task.reporter, may_narrow=False)
    own = loaded.tokenizer.vocabulary()
    students = recipe.task.tokenizer.vocabulary()
    if students != own:
        lacking = sorted(students.keys() - own.keys())[:5]
        problem = f"lacks this run's tokens {' '.join(lacking)}" if lacking else "has other tokens or ids"
        raise InputError(
            f"The tokenizer of --teacher {problem}.\nGive a teacher of the same family as --base, which knows the "
            "data's languages. Without --base or --tokenizer, a new student takes the teacher's tokenizer."
        )
    loaded.model.requires_grad_(False)
    return loaded


def teacher_for(recipe: "Recipe", loaded: Loaded, plan: Plan) -> Teacher:
    """Returns the teacher on the plan's device, where it runs in the student's precision, whole and uncompiled."""
    context = context_of(loaded.model.config)
    longest = recipe.traits().longest_side or plan.block_length
    if longest > context:
        raise InputError(f"--teacher takes {context} tokens, and rows have {longest}. Give --data.length {context}.")
    compiler = "kernels" if plan.setup.compiler == "kernels" else "eager"
    changes = {"compiler": compiler, "processes": 1, "frozen": "fp32", "recompute_activations": False}
    setup = plan.setup.model_copy(update=changes)
    objective = recipe.teacher_objective(loaded.model.to(setup.device), setup)
    return Teacher(objective.eval(), recipe.options.teacher_weight)
