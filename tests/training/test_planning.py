import itertools

import pytest
from support import sentences, write_lines

from lmkiln.config.loading import build
from lmkiln.config.options import TrainOptions
from lmkiln.config.plan import Setup
from lmkiln.training.planning import Planner, vocabulary_size


def options_for(**given):
    return build(TrainOptions, {"task": "causal", **given})


def plan_for(flops=None, data_tokens=10**11, vocabulary=2048, **given):
    return Planner(options_for(**given), data_tokens, vocabulary, lambda shape: shape).plan(Setup(), flops)


def test_model_batch_and_context_grow_with_the_compute():
    plans = [plan_for(10.0**power, budget="1h") for power in range(11, 22)]
    for smaller, larger in itertools.pairwise(plans):
        assert smaller.model.parameters <= larger.model.parameters
        assert smaller.batch_tokens <= larger.batch_tokens and smaller.model.context <= larger.model.context
    assert plans[-1].model.parameters > 10**9 and plans[-1].expected_tokens > 8 * plans[-1].model.parameters


def test_the_vocabulary_follows_the_budget_and_the_text():
    def size(budget, characters):
        return vocabulary_size(options_for(budget=budget), characters)[0]

    assert size("24h", 10**10) > size("10min", 10**10) > size("10min", 10**5)


def test_given_values_hold_for_the_whole_run():
    plan = plan_for(1e13, budget="1h", batch_tokens=3072, data={"length": 384}, model={"layers": 5, "width": 80})
    assert [(stage.tokens, stage.length) for stage in plan.stages] == [(3072, 384)]
    assert (plan.model.layers, plan.model.width) == (5, 80)


@pytest.mark.parametrize("size", [10**7, 124 * 10**6, 10**9])
def test_a_size_picks_a_shape(size):
    plan = plan_for(budget="10steps", vocabulary=32768, model={"size": size})
    assert plan.model.parameters == pytest.approx(size, rel=0.12)


def test_a_short_single_pass_is_not_regularised():
    plan = plan_for(budget="20steps")
    assert plan.model.dropout == 0 and plan.optimizer.weight_decay < 0.01 and not plan.validation.keep_best


@pytest.mark.parametrize(
    ("budget", "lengths"), [("2M-tokens", [256]), ("100M-tokens", [256, 512]), ("20B-tokens", [512, 2048])]
)
def test_a_decoders_early_rows_are_never_cut_below_256(budget, lengths):
    assert [stage.length for stage in plan_for(budget=budget).stages] == lengths


def test_a_new_decoder_gets_a_batch_of_2048_in_a_short_run(kiln):
    write_lines(kiln.folder / "text.txt", sentences(2000))
    result = kiln.here("train", "causal", "text.txt", "--budget", "700K-tokens", "--no-compile", "--dry-run", "--json")
    assert result.json["plan"]["stages"][0]["tokens"] == 2048


@pytest.mark.parametrize(
    ("options", "length"),
    [
        (["--budget", "1epoch"], 128),
        (["--budget", "4epochs"], 256),
        (["--budget", "1epoch", "--model.arch", "gpt2"], 256),
        (["--budget", "1epoch", "--model.context", "256"], 256),
    ],
)
def test_a_brief_run_over_fresh_text_gets_short_rows_and_keeps_its_context(kiln, options, length):
    write_lines(kiln.folder / "text.txt", sentences(2000))
    plan = kiln.here("train", "causal", "text.txt", *options, "--no-compile", "--dry-run", "--json").json["plan"]
    assert ([stage["length"] for stage in plan["stages"]], plan["model"]["context"]) == ([length], 256)
