"""Students: the loss with a teacher, and a start from some of a model's layers."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from support import (
    TINY,
    assert_close_runs,
    assert_same_run,
    metrics,
    read_json,
    reviews,
    train_here,
    write_lines,
    write_pairs,
)

import lmkiln
from lmkiln.config.options import ModelOptions
from lmkiln.models.builder import load_model
from lmkiln.models.kept_layers import keep_layers
from lmkiln.tasks.kinds import DECODER, ENCODER, ENCODER_DECODER

STILL = {"budget": "1steps", "optimizer": {"lr": 1e-9}, "teacher_weight": 0.7}


def logits_of(run, auto_class, row, names):
    model = getattr(transformers, auto_class).from_pretrained(run / "model")
    with torch.no_grad():
        return model(**{name: torch.tensor([row[name]]) for name in names}).logits[0]


def assert_first_loss_is_mixed(run, student, teacher, auto_class, names):
    losses = []
    for row in lmkiln.batches(run):
        labels = torch.tensor(row["labels"]).flatten()
        own, taught = (logits_of(x, auto_class, row, names).reshape(len(labels), -1) for x in (student, teacher))
        kept = labels >= 0
        mixed = 0.7 * taught[kept].softmax(1) + 0.3 * F.one_hot(labels[kept], own.shape[1])
        losses += F.cross_entropy(own[kept], mixed, reduction="none").tolist()
    assert metrics(run)[0]["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-3)


@pytest.mark.parametrize("arch", ["qwen3", "gpt2"])
def test_a_decoders_loss_mixes_the_teachers_probabilities_with_the_targets(tmp_path, reference, text, arch):
    shape = {"arch": arch, "layers": 1, "width": 32, "dropout": 0}
    rows = {"data": {"length": 32}, "batch_tokens": 128}
    student = train_here("causal", text, teacher=reference, model=shape, budget="5steps", out=tmp_path / "a", **rows)
    run = train_here("causal", text, base=student, teacher=reference, out=tmp_path / "b", **rows, **STILL)
    assert_first_loss_is_mixed(run, student, reference, "AutoModelForCausalLM", ["input_ids"])


@pytest.mark.parametrize("arch", ["mbart", "bart"])
def test_a_translators_does_too(tmp_path, translator, arch):
    files = write_pairs(tmp_path, "train", 60)
    data = {"source": files["en"], "target": files["de"], "teacher": translator, "label_smoothing": 0}
    shape = {"arch": arch, "layers": 1, "width": 32, "dropout": 0}
    student = train_here("seq2seq", **data, model=shape, budget="5steps", out=tmp_path / "a")
    run = train_here("seq2seq", **data, base=student, model={"dropout": 0}, out=tmp_path / "b", **STILL)
    names = ["input_ids", "attention_mask", "decoder_input_ids"]
    assert_first_loss_is_mixed(run, student, translator, "AutoModelForSeq2SeqLM", names)


def test_a_classifier_follows_its_teacher_against_the_labels(tmp_path, classifier):
    """The teacher's classes are stored in the other order, and every label is wrong."""
    teacher = transformers.AutoModelForSequenceClassification.from_pretrained(classifier / "model")
    for parameter in teacher.classifier.parameters():
        parameter.data = parameter.data.flip(0)
    teacher.config.id2label = {0: teacher.config.id2label[1], 1: teacher.config.id2label[0]}
    teacher.save_pretrained(tmp_path / "teacher")
    transformers.AutoTokenizer.from_pretrained(classifier / "model").save_pretrained(tmp_path / "teacher")
    header, *lines = reviews(300)
    wrong = [
        line.replace(",day", ",night") if line.endswith("day") else line.replace(",night", ",day") for line in lines
    ]
    data = write_lines(tmp_path / "wrong.csv", [header, *wrong])
    valid = write_lines(tmp_path / "right.csv", reviews(50, seed=9))
    settings = {"teacher": tmp_path / "teacher", "teacher_weight": 1, "valid": valid, "budget": "60steps"}
    run = train_here("classify", data, model={"layers": 1, "width": 64}, out=tmp_path / "run", **settings)
    assert read_json(run / "summary.json")["valid_accuracy"] > 0.9
    other = write_lines(tmp_path / "other.csv", [line.replace(",day", ",noon") for line in reviews(60)])
    with pytest.raises(lmkiln.InputError, match="Not in both: day, noon"):
        train_here("classify", other, teacher=classifier, budget="1steps", out=tmp_path / "refused")


def test_a_student_resumes_exactly_and_on_two_ranks(kiln, reference, text):
    command = ["train", "causal", text, *TINY, "--teacher", reference, "--budget", "8steps", "--model.dropout", "0"]
    command += ["--checkpoint-every", "2steps", "--keep-every", "3steps"]
    kiln.here(*command, "--out", "whole")
    kiln(*command, "--out", "killed", fault="at_step([5], lambda _: first_time() and kill())")
    assert_same_run(kiln.folder / "killed", kiln.folder / "whole")
    kiln(*command, "--out", "ranks", "--processes", "2")
    assert_close_runs(kiln.folder / "ranks", kiln.folder / "whole")
    for run in ("whole", "killed", "ranks"):
        assert [x.name for x in sorted((kiln.folder / run / "milestones").iterdir())] == [
            "step-00000003",
            "step-00000006",
        ]
    milestone = kiln.folder / "killed/milestones/step-00000006"
    checkpoint = load_file(kiln.folder / "whole/checkpoints/step-00000006/model.safetensors")
    assert all(checkpoint[name].equal(x) for name, x in load_file(milestone / "model.safetensors").items())
    assert lmkiln.generate(milestone, "The").startswith("The")


def test_a_teacher_with_other_tokens_is_refused(tmp_path, reference, text):
    with pytest.raises(lmkiln.InputError, match="tokenizer of --teacher"):
        train_here("causal", text, tokenizer="bytes", teacher=reference, budget="1steps", out=tmp_path / "run")


SIZES = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 4}
FAMILIES = {
    "gpt2": (DECODER, SIZES, ["transformer.h"]),
    "qwen3": (DECODER, SIZES | {"num_key_value_heads": 2, "intermediate_size": 16}, ["model.layers"]),
    "bert": (ENCODER, SIZES | {"intermediate_size": 16}, ["bert.encoder.layer"]),
    "t5": (ENCODER_DECODER, SIZES | {"d_ff": 16, "num_decoder_layers": 4}, ["encoder.block", "decoder.block"]),
    "mbart": (ENCODER_DECODER, SIZES | {"decoder_layers": 4}, ["model.encoder.layers", "model.decoder.layers"]),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_kept_layers_are_the_chosen_ones(tmp_path, family):
    kind, fields, stacks = FAMILIES[family]
    whole = getattr(transformers, kind.auto_class).from_config(transformers.AutoConfig.for_model(family, **fields))
    whole.save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    keep_layers(config, ModelOptions(keep_layers="1,3"))
    student, _ = load_model(str(tmp_path), config, kind)
    student.save_pretrained(tmp_path / "student")
    student = getattr(transformers, kind.auto_class).from_pretrained(tmp_path / "student")
    assert student.get_input_embeddings().weight.equal(whole.get_input_embeddings().weight)
    for stack in stacks:
        layers = whole.get_submodule(stack)
        for layer, source in zip(student.get_submodule(stack), (layers[1], layers[3]), strict=True):
            assert all(layer.state_dict()[name].equal(x) for name, x in source.state_dict().items())


def test_half_of_a_model_is_trained_from_the_command(kiln, text):
    options = ["causal", text, "--budget", "2steps", "--data.length", "32"]
    kiln.here("train", *options, "--model.layers", "4", "--model.width", "32", "--out", "big")
    options += ["--base", "big", "--teacher", "big"]
    kiln.here("train", *options, "--model.keep-layers", "half", "--out", "small")
    config = json.loads((kiln.folder / "small/model/config.json").read_bytes())
    assert config["num_hidden_layers"] == 2 and "lmkiln_kept_layers" not in config
    assert "layers 0 to 3, and no 4" in kiln.here("train", *options, "--model.keep-layers", "0,4", status=2).stderr
