import itertools

import numpy as np
import pytest
from support import sentences, write_lines

import lmkiln
from lmkiln.config.loader import build
from lmkiln.config.plan import Setup, Shape, Traits
from lmkiln.config.units import parse_duration
from lmkiln.planning.planner import Planner
from lmkiln.planning.vocabulary import vocabulary_size
from lmkiln.tasks import AllOptions


def options_for(**given):
    return build(AllOptions, {"task": "causal", **given})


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
        return vocabulary_size(options_for(budget=budget, device="cpu"), characters)[0]

    assert size("24h", 10**10) > size("10min", 10**10) > size("10min", 10**5)


@pytest.mark.parametrize(
    ("given", "characters", "expected"),
    [
        ({"vocab_for": "cpu"}, 5e7, 16384),
        ({"vocab_for": "cpu"}, 2e5, 512),
        ({"vocab_for": "cpu", "optimizer": {"lr": 1e-3}}, 5e7, 1024),
        ({"vocab_for": "mps"}, 5e7, 4096),
    ],
)
def test_a_short_run_gets_a_large_vocabulary_where_it_counts_and_samples(given, characters, expected):
    assert vocabulary_size(options_for(budget="16s", **given), characters, True, counted_size=16384)[0] == expected


@pytest.mark.parametrize(
    ("task", "given", "counts"),
    [
        ("masked", {}, True),
        ("masked", {"data.pack": False}, False),
        ("masked", {"data.weights": [1]}, False),
        ("masked", {"data.stream": True}, False),
        ("seq2seq", {"source_language": "en", "target_language": "de"}, True),
        ("seq2seq", {"language": "en"}, False),
    ],
)
def test_only_data_that_will_be_counted_gets_the_larger_vocabulary(task, given, counts, tmp_path):
    random = np.random.default_rng(0)
    words = ["".join(letters) for letters in random.choice(list("etaoinshrdlu"), (3000, 6))]
    text = write_lines(tmp_path / "text.txt", map(" ".join, random.choice(words, (20_000, 12))))
    data = {"data.sources": [text]} if task == "masked" else {"source": text, "target": text}
    prepared = lmkiln.prepare(task, **data, **given, budget="16s", vocab_for="cpu", launcher="inline")
    assert (prepared["vocab_size"] > 1100) == counts


@pytest.mark.parametrize(("device", "is_on"), [("cpu", True), ("cuda", False)])
def test_only_a_cpu_samples_and_counts_a_large_model(device, is_on):
    traits = Traits(starts_from_counts=True, samples_per_width=4)
    options = options_for(budget="100M-tokens", model={"width": 384})
    plan = Planner(options, 10**9, 32768, lambda shape: shape, traits=traits).plan(Setup(device=device), None)
    assert (plan.model.sampled_tokens > 0, plan.bigram_tokens > 0) == (is_on, is_on)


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
    ("budget", "lengths"),
    [("2M-tokens", [128]), ("3M-tokens", [256]), ("100M-tokens", [256, 512]), ("20B-tokens", [512, 2048])],
)
def test_a_decoders_rows_are_below_256_only_in_a_brief_run(kiln, text, monkeypatch, budget, lengths):
    """The planner is the command's own, told that there is enough text for one pass."""
    real_plan = Planner.plan

    def plan_with_endless_text(planner, *arguments):
        planner.data_tokens = 10**11
        return real_plan(planner, *arguments)

    monkeypatch.setattr(Planner, "plan", plan_with_endless_text)
    options = ["--model.layers", "1", "--model.width", "32", "--batch-tokens", "2048", "--no-compile"]
    result = kiln.here("train", "causal", text, *options, "--budget", budget, "--dry-run", "--json")
    assert [stage["length"] for stage in result.json["plan"]["stages"]] == lengths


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


SPEEDS = {"H100": 2e14, "T4": 1.5e13}  # Assumed, in FLOP/s.
DECODER = Traits(batch_scale=1.5, brief_run_rows=128, starts_from_counts=True)
ENCODER = Traits(arch="modernbert", output_share=0.3, signal=0.5, contexts=(128, 128, 512, 512), short_rows=32)
ROWS = {30: 30_000}  # About Multi30k's.
TRANSLATOR = Traits(has_two_sides=True, output_share=0.5, signal=0.5, smooths_labels=True, row_lengths=ROWS)
CLASSIFIER = Traits(output_share=0.0, signal=0.1, batch_scale=0.5, row_lengths=ROWS)
CHAT = Traits(batch_scale=0.5, row_lengths=ROWS, packs_examples=True)
BASE = Shape(arch="llama", layers=30, width=576, heads=9, mlp=1536, context=2048, vocab_size=49152, parameters=135e6)


def gpu_plan(card, count, budget, characters, traits=DECODER, base=None, **given):
    """The plan, and its passes."""
    options = options_for(budget=budget, vocab_for=f"{count}x{card}", **given)
    tokens = round(characters / 3.2)
    vocabulary = vocabulary_size(options, characters)[0]
    total = parse_duration(budget)
    planner = Planner(options, tokens, vocabulary, lambda shape: shape, base, 65536 * count, traits)
    plan = planner.plan(Setup(), 0.8 * count * SPEEDS[card] * total.amount if total.is_time else None)
    return plan, plan.expected_tokens / tokens


@pytest.mark.parametrize(
    ("card", "count", "budget", "characters", "vocabulary", "width", "batch"),
    [
        ("H100", 1, "1min", 1e9, 8192, 384, 65536),
        ("H100", 1, "10min", 1e9, 16384, 512, 65536),
        ("H100", 1, "8h", 4e10, 32768, 1024, 131072),
        ("H100", 8, "1min", 4e10, 16384, 512, 262144),
        ("H100", 8, "10min", 4e10, 32768, 768, 524288),
        ("H100", 8, "8h", 4e10, 32768, 1536, 524288),
        ("T4", 1, "1min", 1e9, 8192, 256, 16384),
        ("T4", 1, "10min", 1e9, 8192, 384, 65536),
    ],
)
def test_a_gpu_with_enough_text_gets_a_balanced_plan(card, count, budget, characters, vocabulary, width, batch):
    plan, passes = gpu_plan(card, count, budget, characters)
    assert (plan.model.vocab_size, plan.model.width, plan.batch_tokens) == (vocabulary, width, batch)
    assert plan.expected_tokens / batch > 1000 and 3 < plan.expected_tokens / plan.model.parameters < 20
    assert passes < 2 and "end early" not in plan.describe()
    # The vocabulary is chosen before any timing, and is the one that the real tokens call for, or the next.
    called_for = vocabulary_size(options_for(budget=f"{plan.expected_tokens}tokens"), characters)[0]
    assert vocabulary == called_for or (budget == "1min" and vocabulary == 2 * called_for)


@pytest.mark.parametrize(("count", "budget"), [(1, "10min"), (1, "8h"), (8, "8h")])
def test_20_megabytes_on_h100s_get_the_same_20_passes_whatever_the_budget(count, budget):
    plan, passes = gpu_plan("H100", count, budget, 2e7)
    assert (passes, plan.model.vocab_size, plan.model.width, plan.batch_tokens) == (20, 4096, 384, 16384)
    assert plan.model.dropout > 0.1 and plan.validation.keep_best and "end early" in plan.describe()


@pytest.mark.parametrize(
    ("traits", "base", "expected"),
    [
        (ENCODER, None, 200),
        (TRANSLATOR, None, 100),
        (CLASSIFIER, None, 20),
        (CHAT, None, 20),
        (TRANSLATOR, BASE, 20),
        (CLASSIFIER, BASE, 10),
        (CHAT, BASE, 3),
        (CHAT, BASE.model_copy(update={"parameters": 500_000}), 20),
    ],
)
def test_the_limit_depends_on_the_task_and_the_base(traits, base, expected):
    assert gpu_plan("H100", 1, "8h", 3.2 * 900_000, traits, base)[1] == expected


@pytest.mark.parametrize("given", [{}, {"batch_tokens": 65536}])
@pytest.mark.parametrize("characters", [1000, 30_000])
def test_the_limit_leaves_tiny_data_enough_steps(characters, given):
    plan, _ = gpu_plan("T4", 1, "10min", characters, base=BASE, **given)
    assert 90 <= plan.expected_tokens / plan.batch_tokens <= 150


def test_a_run_that_the_limit_ends_is_not_stopped_before_it_anneals():
    def patience(budget, **given):
        return gpu_plan("H100", 1, budget, 3.2 * 900_000, TRANSLATOR, **given)[0].validation.patience

    assert (patience("8h"), patience("8h", patience=3), patience("100epochs")) == (0, 3, 6)


def test_neither_a_counted_budget_nor_a_stream_is_cut():
    assert gpu_plan("H100", 1, "500epochs", 2e7)[1] == 500
    assert gpu_plan("H100", 1, "10B-tokens", 2e7)[0].expected_tokens == 10**10
    assert gpu_plan("H100", 1, "8h", 2e7, data={"stream": True})[0].pass_limit is None


@pytest.mark.parametrize(("traits", "tokens"), [(DECODER, 5_000_000), (ENCODER, 5_000_000), (TRANSLATOR, 900_000)])
def test_20_minutes_of_two_fast_cores_stay_below_the_limit(traits, tokens):
    planner = Planner(options_for(budget="20min"), tokens, 4096, lambda shape: shape, traits=traits)
    plan = planner.plan(Setup(), 1200 * 4e11)
    assert plan.expected_tokens < 0.7 * plan.pass_limit.passes * tokens
