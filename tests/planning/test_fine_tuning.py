import pytest

from lmkiln.config.loader import build
from lmkiln.config.plan import Setup, Shape, Traits
from lmkiln.planning.planner import Planner
from lmkiln.tasks import AllOptions

BASE = Shape(arch="bert", layers=6, width=384, heads=12, mlp=1536, context=512, vocab_size=30522, parameters=23 * 10**6)
SPEED = 150e9


def plan_for(budget, seconds=None, examples=9000, classes=77, **given):
    options = build(AllOptions, {"task": "classify", "base": "encoder", "budget": budget, **given})
    traits = Traits(output_share=0, batch_scale=0.5, row_lengths={16: examples}, freezes=True, solved_outputs=classes)
    planner = Planner(options, 16 * examples, BASE.vocab_size, lambda shape: shape, BASE, traits=traits)
    return planner.plan(Setup(), seconds and seconds * SPEED)


@pytest.mark.parametrize("classes", [2, 77])
def test_a_larger_budget_trains_more_layers(classes):
    plans = [plan_for(f"{seconds}s", seconds, classes=classes) for seconds in (3, 15, 30, 60, 150, 240, 600)]
    frozen = [plan.model.frozen_layers for plan in plans]
    assert frozen == sorted(frozen, reverse=True) and set(frozen) == ({6, 5, 3, 0} if classes == 77 else {6, 3, 0})


def test_rates_are_raised_for_short_time_and_lowered_for_few_examples():
    def rate(budget, examples):
        return plan_for(budget, examples=examples, batch_tokens=512).optimizer.matrix_lr

    usual = rate("10epochs", 9000)
    assert rate("100steps", 9000) == pytest.approx(2 * usual)
    assert rate("10epochs", 8 * 77) == pytest.approx(usual / 2)


def test_solving_ends_within_the_budget():
    assert 10 < plan_for("15s", 15).fine_tuning.head_seconds < 14


def test_only_a_time_budget_freezes_unasked():
    assert plan_for("10steps").model.frozen_layers == 0
    assert plan_for("10steps", freeze=4).model.frozen_layers == 4
    assert plan_for("15s", 15, freeze=0).model.frozen_layers == 0


def test_kept_states_are_bounded():
    tuning = plan_for("3epochs", examples=10**7, freeze=3).fine_tuning
    assert 0 < tuning.kept_examples * 16 * BASE.width * 4 <= 2**29
