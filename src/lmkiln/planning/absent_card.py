"""Plans a run for GPUs that this machine doesn't have. It needs the data and the base's config, but no weights."""

from typing import Any

from lmkiln.config.hardware import Cards, parse_cards
from lmkiln.config.plan import Plan, Precision, Setup
from lmkiln.devices.device import Device
from lmkiln.distributed.group import Group
from lmkiln.planning import memory
from lmkiln.planning.new_run import NewRunPlanner
from lmkiln.planning.setup import SetupDraft
from lmkiln.planning.storage import fit_weights
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.util.clock import AwakeClock
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

_USABLE_SHARE = 0.98  # An estimate that suits cards with error correction, which show the least of what they hold.


class AbsentCard(Device):
    """Answers the planner's questions from a table. It stands for all the cards' speed, and for one's memory."""

    def __init__(self, cards: Cards) -> None:
        super().__init__("meta")
        self.name = f"the {cards.name}"
        self.keeps_attention_scores = False
        self.efficient_batch_tokens *= cards.count
        self._cards = cards

    def matmul_rate(self, precision: Precision) -> float:
        return self._cards.count * self._cards.flops / (8 if precision == "fp32" else 1)

    def memory(self) -> int:
        return round(_USABLE_SHARE * self._cards.gigabytes * 1e9) - 2**30  # CUDA's own context.


def plan_for(name: str, task: PreparedTask, reporter: Reporter) -> Plan:
    """Returns the plan that a run on the named cards would start from, with its speed and memory estimated."""
    cards = parse_cards(name)
    options = task.options
    if options.precision == "int16":
        raise InputError("--precision int16 is for CPUs, and --plan-for names a GPU. Leave out one of them.")
    device = AbsentCard(cards)
    precision = cards.precision if options.precision == "auto" else options.precision
    setup = Setup(device="cuda", precision=precision, processes=cards.count)
    no_probe: Any = None
    planner = NewRunPlanner(task, SetupDraft(options, (), reporter, device, no_probe, setup), Group(), AwakeClock())
    plan = planner.untried_plan()
    plan.reasons |= {"device": f"{device.name}, untried", "compiler": "a run chooses this on the card itself"}
    fit_weights(plan, device, options, reporter, is_new=True)
    plan.reasons["micro-batch"] = memory.fit_micro_batch(task, None, plan, device, failures=0)
    return plan
