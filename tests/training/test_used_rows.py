"""An embedding that is updated by rows takes AdamW's step on the rows that a batch uses, and leaves the others."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import transformers

from lmkiln.config.plan import Rates
from lmkiln.training.optimizer import Optimizer

TABLE = "bert.embeddings.word_embeddings.weight"
RATES = {"matrix_lr": 0.01, "embedding_lr": 0.01, "output_lr": 0.01, "vector_lr": 0.01, "momentum": 0.9}


def trained(batches, by_rows, ranks=1, auto=transformers.AutoModelForSequenceClassification):
    """Each batch is a list of micro-batches. Returns the table before the first step and after each."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = auto.from_config(transformers.BertConfig(vocab_size=20, **sizes)).eval()
    rates = Rates(name="adamw", betas=(0.9, 0.95), weight_decay=0, clip=0.01, updates_used_rows=by_rows, **RATES)
    optimizer = Optimizer(model, rates, "fp32", SimpleNamespace(size=ranks))
    table = optimizer.parameters[TABLE]
    tables = [table.detach().clone()]
    for update, batch in enumerate(batches, 1):
        optimizer.zero_gradients()
        for ids in batch:
            model(torch.tensor([ids])).logits.exp().sum().backward()
        optimizer.step(1.0, update, optimizer.gradient_norm().item())
        tables.append(table.detach().clone())
    return tables, table.grad.is_sparse


@pytest.mark.parametrize("ranks", [1, 2])
def test_rows_that_every_step_uses_move_as_under_adamw(ranks):
    batches = [[[1, 2, 2], [3, 1]], [[3, 2, 1]], [[2], [1, 3, 3]]]
    found, is_sparse = trained(batches, by_rows=True, ranks=ranks)
    expected, _ = trained(batches, by_rows=False)
    assert is_sparse == (ranks == 1)
    assert torch.allclose(found[-1], expected[-1], atol=1e-5) and not torch.allclose(found[-1], found[0], atol=1e-3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_row_moves_only_in_the_steps_that_use_it(ranks):
    tables, _ = trained([[[1, 2]], [[2, 3, 0]]], by_rows=True, ranks=ranks)
    moved = [(after != before).any(1).nonzero().flatten().tolist() for before, after in pairwise(tables)]
    assert moved == [[1, 2], [2, 3]]  # Row 0 is the padding's.


def test_a_table_that_is_also_the_output_layer_is_updated_whole():
    tables, is_sparse = trained([[[1, 2]]], by_rows=True, auto=transformers.AutoModelForMaskedLM)
    assert not is_sparse and (tables[1] != tables[0]).any(1).all()
