"""A task is in one place: nothing outside tasks/ knows it by name."""

import ast
import pkgutil
import re

from support import ROOT

from lmkiln.tasks import TASKS
from lmkiln.tasks.kinds import KINDS

SOURCE = ROOT / "src/lmkiln"
# These have another meaning there: a word in cache keys, and a kernel's argument.
OTHER_MEANINGS = {("data/tokenizers/needs.py", "decoder"), ("models/kernels/gpu/short_attention.py", "causal")}
OTHER_MEANINGS.add(("serving/openai_routes.py", "chat"))  # The option --chat of `generate`.
OTHER_MEANINGS |= {("config/values.py", "encoder"), ("config/values.py", "decoder")}  # Parts that --freeze takes.
# These name the command and the function `lmkiln embed`, and not the task.
OTHER_MEANINGS |= {(name, "embed") for name in ("__init__.py", "api/__init__.py", "cli/catalog.py", "cli/commands.py")}


def mentions(tree):
    """Yields the names of tasks and kinds that stand alone as strings, and the imports of what is one task's own."""
    private = [f"lmkiln.tasks.{name}" for name in [*TASKS, "kinds"]]
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and node.value in [*TASKS, *KINDS]:
            yield node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [".".join(filter(None, [getattr(node, "module", None), each.name])) for each in node.names]
            yield from (path for path in paths if any(f"{path}.".startswith(f"{each}.") for each in private))


def test_nothing_outside_tasks_names_a_task_or_a_kind_of_model():
    found = set()
    for file in SOURCE.rglob("*.py"):
        if not file.is_relative_to(SOURCE / "tasks"):
            name = file.relative_to(SOURCE).as_posix()
            found |= {(name, each) for each in mentions(ast.parse(file.read_bytes()))}
    assert found == OTHER_MEANINGS


def test_the_search_finds_each_way_of_naming_one():
    code = "from lmkiln.tasks import chat\nimport lmkiln.tasks.kinds\nif role == 'encoder' or task == 'masked': pass"
    assert sorted(mentions(ast.parse(code))) == ["encoder", "lmkiln.tasks.chat", "lmkiln.tasks.kinds", "masked"]


def test_no_module_is_loose_at_the_top():
    assert sorted(file.name for file in SOURCE.glob("*.py")) == ["__init__.py", "__main__.py"]


def test_every_fault_that_a_test_injects_names_something_that_exists():
    """A fault in a module that has moved would never be injected, and its test might pass for nothing."""
    code = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "tests").rglob("*.py"))
    targets = set(re.findall(r"""(?:around|before)\(["'](lmkiln[\w.]+:[\w.]+)["']""", code))
    assert len(targets) > 10 and all(map(pkgutil.resolve_name, targets))
