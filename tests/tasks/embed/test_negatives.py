"""Which passages a query is compared with, and the losses beside sentence-transformers' own."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import train_here

import lmkiln
from lmkiln.tasks.embed.loss import batch_loss
from lmkiln.tasks.embed.metrics import Ranking
from lmkiln.tasks.embed.mining import mined_order
from lmkiln.tasks.embed.modules import Modules
from lmkiln.tasks.embed.rows import Pair, TextReader, batch_of_pairs

VECTORS = torch.randn(20, 8, generator=torch.Generator().manual_seed(0))


def loss_of(rows, scores=None):
    """Each row is a query, its passage and any negatives. A text is one token, whose number picks its vector."""
    texts = [[np.array([number]) for number in row] for row in rows]
    scores = scores or [np.nan] * len(rows)
    pairs = [Pair(row[:1], row[1], row[2:], score) for row, score in zip(texts, scores, strict=True)]
    batch = batch_of_pairs(pairs, TextReader(SimpleNamespace(pad_id=0), Modules(), 8))
    extra = {name: torch.from_numpy(array) for name, array in batch.extra.items()}
    tensors = replace(batch, labels=torch.from_numpy(batch.labels), extra=extra)
    return batch_loss(VECTORS[batch.input_ids[:, 0]], tensors, 0.05).item() / batch.targets


def chosen_among(query, candidates):
    """Returns the loss of choosing the first candidate."""
    return -(20 * torch.cosine_similarity(VECTORS[[query]], VECTORS[candidates])).log_softmax(0)[0].item()


def test_the_losses_equal_sentence_transformers():
    from sentence_transformers.sentence_transformer.losses import CoSENTLoss, MultipleNegativesRankingLoss

    triples = np.arange(15).reshape(5, 3)
    sides = [VECTORS[column] for column in triples.T]
    expected = MultipleNegativesRankingLoss(None).compute_loss_from_embeddings(sides, None)
    assert loss_of(triples) == pytest.approx(expected.item(), rel=1e-5)
    scores = [1.0, 4.5, 2.0, 2.0, 0.0]
    expected = CoSENTLoss(None).compute_loss_from_embeddings(sides[:2], torch.tensor(scores))
    assert loss_of(triples[:, :2], scores) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("rows", "candidates"),
    [
        ([(0, 1), (2, 1), (3, 4)], [[1, 4], [1, 4], [4, 1]]),  # A passage is right for two queries.
        ([(0, 1, 1), (2, 3, 1)], [[1, 3], [3, 1]]),  # The right passage is also given as a negative.
        ([(0, 1), (0, 2), (3, 4)], [[1, 4], [2, 4], [4, 1, 2]]),  # A query has two right passages.
        ([(0, 1), (2, 0), (3, 4)], [[1, 4], [0, 1, 4], [4, 0, 1]]),  # A query is another's passage.
        ([(0, 0), (1, 2)], [[0, 2], [2, 0]]),  # A query is its own passage.
    ],
)
def test_no_right_passage_is_a_negative(rows, candidates):
    expected = np.mean([chosen_among(row[0], each) for row, each in zip(rows, candidates, strict=True)])
    assert loss_of(rows) == pytest.approx(expected, rel=1e-5)


def test_mining_takes_the_best_match_that_is_worse_than_the_right_passage():
    passages = [
        [1, 2, 3],
        [7, 8, 9],
        [1, 10, 11],
        [1, 2, 3],
        [1, 2, 12],
        *([n, n + 1, n + 2] for n in range(20, 80, 3)),
    ]
    pairs = [Pair([np.array(passage)], np.array(passage), [], np.nan) for passage in passages]
    order = mined_order(pairs).tolist()
    assert order[:2] == [0, 4] and sorted(order) == list(range(len(pairs)))


def test_mined_batches_hold_harder_negatives(tmp_path, plain_bert, pairs, write_rows):
    data = write_rows(tmp_path / "train.jsonl", pairs(300))

    def words_shared_with_negatives(mine):
        options = {"base": plain_bert, "budget": "20steps", "batch_tokens": 80, "negatives.mine": mine}
        rows = list(lmkiln.batches(train_here("embed", data, **options, out=tmp_path / str(mine))))
        shared = []
        for query in (row for row in rows if row["labels"] != lmkiln.NO_TARGET):
            passages = (row for row in rows if row["step"] == query["step"] and row["labels"] == lmkiln.NO_TARGET)
            wrong = (row for row in passages if row["text_number"] != query["labels"])
            shared.append(max(len({x for x in query["input_ids"] if x > 13} & set(row["input_ids"])) for row in wrong))
        return np.mean(shared)

    assert words_shared_with_negatives(True) > words_shared_with_negatives(False) + 0.2


def test_graded_relevance_equals_pytrec_eval():
    pytrec_eval = pytest.importorskip("pytrec_eval")
    random = np.random.default_rng(0)
    queries, passages = (random.normal(size=(count, 4)).astype(np.float32) for count in (9, 40))
    names = list(map(str, range(40)))
    relevance = [{str(x): int(x % 3 + 1) for x in random.choice(40, count, False)} for count in range(1, 18, 2)]
    ranking = Ranking(queries)
    for start in range(0, 40, 7):
        ranking.add(names[start : start + 7], passages[start : start + 7])
    judge = pytrec_eval.RelevanceEvaluator(dict(zip(names, relevance, strict=False)), {"ndcg_cut.10", "recall.10"})
    found = {
        name: dict(zip(names, row, strict=True))
        for name, row in zip(names, (queries @ passages.T).tolist(), strict=False)
    }
    judged = judge.evaluate(found).values()
    ours = ranking.metrics(relevance)
    assert ours["ndcg_at_10"] == pytest.approx(np.mean([each["ndcg_cut_10"] for each in judged]))
    assert ours["recall_at_10"] == pytest.approx(np.mean([each["recall_10"] for each in judged]))
