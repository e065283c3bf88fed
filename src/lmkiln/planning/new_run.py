"""Plans a new run on its real task and device."""

from lmkiln.config.plan import Plan
from lmkiln.distributed.group import Group
from lmkiln.planning.compiler import choose_compiler
from lmkiln.planning.planner import Planner
from lmkiln.planning.precision import choose_precision
from lmkiln.planning.setup import SetupDraft, agree_across_ranks
from lmkiln.planning.shapes import flops_per_token
from lmkiln.tasks.prepared_task import PreparedTask
from lmkiln.util.clock import AwakeClock

# A pass's speed over that of a plain matmul. These are estimates, which only pick the model that is then timed.
_GUESSED_EFFICIENCY = {"fp32": 0.5, "int16": 0.6, "bf16": 0.25, "fp16": 0.25}
_TIME_IN_PASSES = 0.8  # An estimate. The rest of a time budget goes to the optimizer, validation and saving.
_LEAST_SHARE_OF_NOMINAL = 0.2  # An estimate of the speed of a small GPU, or of a large one on small batches.


class NewRunPlanner:
    """`nominal_plan` comes first, and is final unless the budget is a time.

    For a time, `guessed_plan` picks a model to time, and `measured_plan` turns that model's real speed into the plan.
    """

    def __init__(self, task: PreparedTask, draft: SetupDraft, group: Group, clock: AwakeClock) -> None:
        self._task = task
        self._draft = draft
        self._device = draft.device
        self._group = group
        self._clock = clock
        self._planner = Planner(
            options=task.options,
            data_tokens=task.data.tokens,
            vocab_size=task.data.tokenizer.size,
            resolve_shape=task.recipe.resolve_shape,
            base=task.recipe.base_shape() if task.options.base else None,
            efficient_batch=draft.device.efficient_batch_tokens * group.size,
            traits=task.recipe.traits(),
            valid_tokens=task.data.valid_tokens,
            reasons={"vocabulary": task.data.basis.vocabulary_reason},
        )
        self._budget = self._planner.budget

    def nominal_plan(self) -> Plan:
        """Plans at the device's nominal speed, and chooses the precision and the compiler that such a run repays."""
        setup = self._draft.setup
        speed = self._device.nominal_flops
        if self._budget.is_time:
            seconds = self._budget.amount
            plan = self._planner.plan(setup, seconds * speed)
            if not self._device.is_cpu:  # A GPU often reaches the limit on passes sooner than it could compile.
                seconds = min(seconds, _flops_of(plan) / (_LEAST_SHARE_OF_NOMINAL * speed))
        else:
            plan = self._planner.plan(setup, None)
            seconds = _flops_of(plan) / speed
        has_kernels = self._task.recipe.has_fused_kernels(plan.model)
        choose_precision(self._draft, seconds, may_time=self._budget.is_time)
        choose_compiler(self._draft, seconds, has_kernels, fixed_shapes=not self._planner.traits.row_lengths)
        agree_across_ranks(setup, self._group)
        return plan

    def guessed_plan(self) -> Plan:
        """Plans at a speed that is guessed from timing a matmul."""
        precision = self._draft.setup.precision
        peak = self._device.matmul_rate(precision) * self._group.size * self._device.cores
        return self._plan_at(peak * _GUESSED_EFFICIENCY[precision])

    def untried_plan(self) -> Plan:
        """Plans with the setup as it stands, and tries nothing on the device."""
        return self.guessed_plan() if self._budget.is_time else self._planner.plan(self._draft.setup, None)

    def measured_plan(self, speed: float) -> Plan:
        """Plans at the FLOP/s that real passes reached."""
        plan = self._plan_at(speed)
        plan.reasons["tokens"] += f", at a measured {speed / 1e9:,.0f} GFLOP/s"
        return plan

    def _plan_at(self, speed: float) -> Plan:
        """Plans for the time that is left of the budget."""
        setup = self._draft.setup
        seconds = max(self._budget.amount - self._clock.now(), 0.1)
        if setup.compiler == "torch.compile":
            # Passes are timed before they are compiled, so what that will cost and gain comes from a table.
            speed *= self._device.compile_gain
            seconds = max(seconds - self._device.compile_seconds, seconds / 4)
        share = _TIME_IN_PASSES - self._planner.traits.tuning_share
        return self._planner.plan(setup, self._group.broadcast(speed * share * seconds))


def _flops_of(plan: Plan) -> float:
    return plan.expected_tokens * flops_per_token(plan.model, plan.block_length)
