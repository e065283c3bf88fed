"""A run takes the steps that a plain loop over torch's own optimizers, clipping and schedules would take."""

import itertools

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import ROOT, TINY_OPTIONS, metrics, read_json, train_here
from torch.optim.lr_scheduler import ChainedScheduler, CosineAnnealingLR, LinearLR, SequentialLR

import lmkiln

RATE = 0.01
DECAY = 0.5
BETAS = (0.7, 0.9)


@pytest.fixture
def base(tmp_path):
    """A stock model with random weights. Muon orthogonalises a narrower one in fewer rounds than torch does."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(ROOT / "tests/stored/version-1/chat/base/model")
    config = transformers.Qwen3Config(
        vocab_size=320,
        hidden_size=288,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=32,
    )
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(config).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def train_on(base, text, **optimizer):
    return train_here(
        "causal",
        text,
        base=base,
        out=base.parent / "run",
        budget="5steps",
        batch_tokens=128,
        device="cpu",
        precision="fp32",
        data={"length": 32},
        optimizer={"weight_decay": DECAY, "betas": BETAS, **optimizer},
        schedule={"name": "linear", "warmup": 0},
    )


def assert_plain_loop_agrees(run, model, optimizers, clip, tolerance):
    """Train `model` on the run's batches, and compare each step's figures and each weight's whole change."""
    initial = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    schedules = [LinearLR(optimizer, 1, 0, total_iters=5) for optimizer in optimizers]
    steps = [list(rows) for _, rows in itertools.groupby(lmkiln.batches(run), lambda row: row["step"])]
    for rows, logged in zip(steps, metrics(run), strict=True):
        logits = model(torch.tensor([row["input_ids"] for row in rows])).logits
        loss = torch.nn.functional.cross_entropy(logits.mT, torch.tensor([row["labels"] for row in rows]))
        model.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
        assert logged["loss"] == pytest.approx(loss.item(), rel=tolerance)
        assert logged["grad_norm"] == pytest.approx(norm.item(), rel=tolerance)
        for each in (*optimizers, *schedules):
            each.step()
    trained = load_file(run / "model/model.safetensors")
    for name, weight in model.named_parameters():
        assert (trained[name] - weight).norm() < tolerance * (weight - initial[name]).norm(), name


def adamw(decayed, others, rate):
    groups = [{"params": decayed, "weight_decay": DECAY}, {"params": others, "weight_decay": 0}]
    return torch.optim.AdamW(groups, rate, BETAS, eps=1e-10)


def split_weights(model):
    """Return the matrices inside the layers, and the weights that are never decayed."""
    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    vectors = [weight for weight in model.parameters() if weight.ndim == 1]
    return matrices, [*vectors, model.get_input_embeddings().weight]


@pytest.mark.parametrize("clip", [0, 0.1, 1000], ids=["unclipped", "clipped", "below the limit"])
def test_adamw_and_clipping_are_torchs(base, text, clip):
    run = train_on(base, text, lr=RATE, clip=clip)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    matrices, undecayed = split_weights(model)
    optimizer = adamw([*matrices, model.lm_head.weight], undecayed, RATE)
    assert_plain_loop_agrees(run, model, [optimizer], clip, tolerance=2e-3)
    assert all(0.1 < row["grad_norm"] < 1000 for row in metrics(run))


@pytest.mark.parametrize("clip", [0, 0.1], ids=["unclipped", "clipped"])
def test_muon_is_torchs(base, text, clip):
    """torch orthogonalises in bf16, so the two agree only to a few percent."""
    run = train_on(base, text, name="muon", matrix_lr=RATE, clip=clip)
    rates = read_json(run / "plan.json")["optimizer"]
    assert rates["embedding_lr"] == rates["output_lr"] == rates["vector_lr"]
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    matrices, undecayed = split_weights(model)
    optimizers = [
        torch.optim.Muon(matrices, RATE, weight_decay=DECAY, momentum=rates["momentum"]),
        adamw([model.lm_head.weight], undecayed, rates["vector_lr"]),
    ]
    assert_plain_loop_agrees(run, model, optimizers, clip, tolerance=0.06)
    # Orthogonalising hides a gradient's size from the weights, so it is the momentum that shows clipping.
    saved = load_file(run / "checkpoints/step-00000005/optimizer.safetensors")
    names = {weight: name for name, weight in model.named_parameters()}
    for weight in matrices:
        momentum = optimizers[0].state[weight]["momentum_buffer"]
        assert (saved[f"momentum.{names[weight]}"] - momentum).norm() < 0.1 * momentum.norm(), names[weight]


def warm_up(optimizer):
    """The first of four steps already has a quarter of the rate."""
    return LinearLR(optimizer, 1 / 4, 1, total_iters=3)


def warm_up_then(optimizer, decay, step):
    return SequentialLR(optimizer, [warm_up(optimizer), decay], [step])


# Of 20 steps. A warm-up that is a share comes before the decay, and one with a unit is multiplied with it.
SCHEDULES = {
    ("constant", "0.2"): warm_up,
    ("linear", "0"): lambda x: LinearLR(x, 1, 0, 20),
    ("linear", "0.2"): lambda x: warm_up_then(x, LinearLR(x, 1, 0, 16), 4),
    ("cosine", "0"): lambda x: CosineAnnealingLR(x, 20),
    ("cosine", "0.2"): lambda x: warm_up_then(x, CosineAnnealingLR(x, 16), 4),
    ("cosine", "4steps"): lambda x: ChainedScheduler([warm_up(x), CosineAnnealingLR(x, 20)]),
    ("trapezoid", "512-tokens"): lambda x: warm_up_then(x, LinearLR(x, 1, 0, 12), 8),
}


@pytest.mark.parametrize(("name", "warmup"), SCHEDULES)
def test_a_schedule_is_torchs(tmp_path, text, name, warmup):
    options = {"optimizer": {"lr": RATE}, "schedule": {"name": name, "warmup": warmup}}
    run = train_here("causal", text, **TINY_OPTIONS, **options, budget="20steps", out=tmp_path / "run")
    optimizer = torch.optim.SGD([torch.zeros(1)], RATE)
    schedule = SCHEDULES[name, warmup](optimizer)
    rates = []
    for _ in range(20):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert [row["lr"] for row in metrics(run)] == pytest.approx(rates)
