import json
import math
import shutil

import pytest
import torch
from support import assert_close_runs, assert_same_run, metrics, posix_only, read_json, train_here, write_lines
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln
from lmkiln.tasks import TASKS
from lmkiln.tasks.prefer.loss import PreferenceLoss

WAYS = {"adapters": {"lora.rank": 4, "optimizer.lr": 1e-2}, "all weights": {"optimizer.lr": 1e-3}}


@pytest.fixture(scope="session", params=WAYS)
def trained(request, made_once, preferring):
    name = f"prefer-{request.param.replace(' ', '-')}"
    return made_once(name, lambda kiln: preferring(kiln.folder / "run", **WAYS[request.param])) / "run"


def rows_of(path):
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))


def as_messages(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [{"role": roles[name], "content": text}] for name, text in row.items()}


def trl_trainer(folder, model, base, rows, **settings):
    trl = pytest.importorskip("trl")
    import datasets

    config = trl.DPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        disable_tqdm=True,
        save_strategy="no",
        per_device_train_batch_size=len(rows),
        per_device_eval_batch_size=len(rows),
        **settings,
    )
    data = datasets.Dataset.from_list(rows)
    policy, reference = (AutoModelForCausalLM.from_pretrained(place) for place in (model, base))
    tokenizer = AutoTokenizer.from_pretrained(base)
    return trl.DPOTrainer(policy, reference, config, train_dataset=data, eval_dataset=data, processing_class=tokenizer)


def test_the_loss_and_the_rewards_equal_trls(tmp_path, trained, preferences, tiny_chat_models):
    rows = list(map(as_messages, rows_of(preferences / "valid.jsonl")))
    theirs = trl_trainer(tmp_path, trained / "model", tiny_chat_models / "llama", rows).evaluate()
    summary = read_json(trained / "summary.json")
    evaluated = lmkiln.evaluate(trained, preferences / "valid.jsonl")
    names = {"loss": "loss", "accuracy": "rewards/accuracies"}
    names |= {"chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected"}
    for ours, name in names.items():
        assert summary[f"valid_{ours}"] == pytest.approx(theirs[f"eval_{name}"], abs=1e-4)
        assert evaluated[ours] == pytest.approx(theirs[f"eval_{name}"], abs=1e-4)
    assert summary["initial_valid_loss"] == pytest.approx(math.log(2)) and summary["initial_valid_accuracy"] == 0.5
    assert summary["valid_loss"] < 0.3 and summary["valid_accuracy"] == 1
    assert evaluated["base_chosen_likelier"] == summary["initial_valid_chosen_likelier"]
    assert evaluated["chosen_likelier"] == summary["valid_chosen_likelier"]


@pytest.mark.parametrize(("family", "chat"), [("llama", True), ("gpt2", False)])
def test_steps_on_the_same_pairs_go_as_trls_do(tmp_path, preferences, tiny_chat_models, family, chat):
    """GPT-2 has dropout in its config, which both turn off. Its pairs are plain text."""
    base = tiny_chat_models / family
    rows = rows_of(preferences / "valid.jsonl")
    settings = {"learning_rate": 3e-4, "lr_scheduler_type": "constant", "adam_beta2": 0.95, "logging_steps": 1}
    trainer = trl_trainer(
        tmp_path, base, base, list(map(as_messages, rows)) if chat else rows, max_steps=4, beta=0.3, **settings
    )
    trainer.train()
    options = {"optimizer.lr": 3e-4, "schedule.name": "constant", "schedule.warmup": 0, "batch_tokens": 2000}
    options |= {"micro_batch_tokens": 200, "beta": 0.3, "chat": chat, "budget": "4steps"}
    run = train_here("prefer", preferences / "valid.jsonl", base=base, out=tmp_path / "run", **options)
    theirs = [row for row in trainer.state.log_history if "loss" in row]
    for name in ("loss", "grad_norm"):
        assert [row[name] for row in metrics(run)] == pytest.approx([row[name] for row in theirs], rel=2e-3)
    assert theirs[-1]["loss"] < 0.5
    assert read_json(run / "model/config.json")["lmkiln_chats"] == chat


@pytest.mark.parametrize("step", [3, 9])
def test_a_resumed_run_is_the_same_run(tmp_path, trained, step):
    """The first pass over the pairs ends between the two."""
    passed = [row["position"] >= 24 for row in metrics(trained)]
    assert not passed[3] and passed[8]
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "summary.json").unlink()
    for later in (run / "checkpoints").iterdir():
        if int(later.name.removeprefix("step-")) > step:
            shutil.rmtree(later)
    lmkiln.resume(run, launcher="inline")
    assert_same_run(run, trained)


@pytest.mark.parametrize("way", WAYS)
def test_the_reference_scores_each_pair_once_and_only_if_it_is_reached(tmp_path, monkeypatch, preferring, way):
    scored = []
    built = []
    eval_step = PreferenceLoss.eval_step
    build = TASKS["prefer"].recipe.model

    def noting(self, batch):
        scored.extend(slot for slot in batch.extra["reference_slot"].tolist() if slot < 2 * 24)
        return eval_step(self, batch)

    monkeypatch.setattr(PreferenceLoss, "eval_step", noting)
    monkeypatch.setattr(TASKS["prefer"].recipe, "model", lambda *given: built.append(1) or build(*given))
    options = WAYS[way] | {"schedule.name": "constant", "schedule.warmup": 0}
    run = preferring(tmp_path / "run", budget="2steps", **options)
    assert 2 * sum(row["blocks"] for row in metrics(run)) == len(scored) < 24 and len(built) == 1

    # The weights have changed by now, and the further pairs must still be scored by the first ones.
    lmkiln.resume(run, budget="12steps", launcher="inline")
    assert sorted(scored) == list(range(2 * 24))
    assert (len(built) == 2) == (way == "adapters")
    whole = preferring(tmp_path / "whole", **options)
    assert [row["loss"] for row in metrics(run)] == [row["loss"] for row in metrics(whole)]


def test_a_changed_base_is_never_taken_for_the_reference(tmp_path, preferring, tiny_chat_models):
    base = shutil.copytree(tiny_chat_models / "llama", tmp_path / "base")
    run = preferring(tmp_path / "run", base=base, budget="1steps")
    model = AutoModelForCausalLM.from_pretrained(tiny_chat_models / "llama")
    with torch.no_grad():
        model.lm_head.weight.mul_(1.01)
    model.save_pretrained(base)
    with pytest.raises(lmkiln.InputError, match="--base have changed"):
        lmkiln.resume(run, budget="9steps", launcher="inline")


def test_the_report_shows_replies_before_and_after(trained):
    (section,) = read_json(trained / "summary.json")["sections"]
    assert section["columns"][:3] == ["Prompt", "Before", "After"]
    assert all(" The " in prompt and wanted.endswith("please.") for prompt, _, _, wanted in section["rows"])
    assert any(before != after for _, before, after, _ in section["rows"])
    assert section["title"] in (trained / "report.html").read_text(encoding="utf-8")
    assert "Validation accuracy | 1" in (trained / "model/README.md").read_text(encoding="utf-8")


def test_only_the_data_has_to_be_named(kiln, preferences):
    done = kiln.here("train", "prefer", preferences / "train.jsonl", "--budget", "20steps", "--out", "run", "--json")
    assert done.json["valid_accuracy"] == 1 and "`lmkiln train chat` makes one" in done.stderr
    scored = kiln.here("evaluate", "run", preferences / "valid.jsonl", "--json")
    assert set(scored.json) == {"chosen_likelier", "examples"} and "--base" in scored.stderr


def test_a_subclass_changes_the_loss_of_a_pair(tmp_path, preferences, tiny_chat_models):
    code = ["from lmkiln.tasks.prefer.task import Prefer", "class Hinge(Prefer):"]
    code += ["    def pair_losses(self, margins): return (1 - margins).relu()"]
    task = f"{write_lines(tmp_path / 'hinge.py', code)}:Hinge"
    base = tiny_chat_models / "llama"
    run = train_here(task, preferences / "valid.jsonl", base=base, budget="1steps", out=tmp_path / "run")
    assert metrics(run)[0]["loss"] == pytest.approx(1, abs=1e-4)


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize(("way", "parallel"), [("adapters", "ddp"), ("all weights", "fsdp")])
def test_two_ranks_go_on_as_one_would(tmp_path, kiln, preferring, way, parallel):
    """The longer budget takes the ranks to pairs that the reference has not scored yet."""
    runs = [preferring(tmp_path / name, budget="2steps", **WAYS[way]) for name in ("one", "two")]
    lmkiln.resume(runs[0], budget="9steps", launcher="inline")
    kiln("resume", runs[1], "--budget", "9steps", "--processes", "2", "--parallel", parallel)
    assert_close_runs(runs[1], runs[0])
