"""Trains, saves, uses and scores embedding models, beside sentence-transformers and pytrec_eval."""

import json
import shutil

import numpy as np
import pytest
from servers import page_of, try_on
from support import (
    assert_card_runs,
    assert_close_runs,
    assert_same_run,
    metrics,
    posix_only,
    read_json,
    sentences,
    train_here,
    write_lines,
)

import lmkiln

TEXTS = ["where is balan?", "", "Here are koris mifem. " * 20, "  tudok [SEP] zepux ", "é 漢"]


def stock(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def test_it_learns_and_reports(searcher):
    summary = read_json(searcher / "summary.json")
    assert summary["valid_ndcg_at_10"] > summary["initial_valid_ndcg_at_10"] + 0.05
    assert summary["valid_loss"] < 0.8 * summary["initial_valid_loss"]
    assert "where is" in summary["sample"]
    assert "nDCG@10" in (searcher / "report.html").read_text(encoding="utf-8")
    assert 'library_name: "sentence-transformers"' in (searcher / "model/README.md").read_text(encoding="utf-8")


def test_sentence_transformers_gives_the_same_vectors(kiln, searcher):
    model = stock(searcher / "model")
    assert model.prompts == {"query": "find: ", "document": "in here: "}
    assert model.max_seq_length == 24 and not model[1].include_prompt

    write_lines(kiln.folder / "texts.txt", TEXTS)
    said = kiln.here("embed", searcher, "--input", "texts.txt", "--output", "vectors.npy").stderr
    assert "longer than 24 tokens: 1." in said and "--prompt-name query" in said
    np.testing.assert_allclose(np.load(kiln.folder / "vectors.npy"), model.encode(TEXTS), atol=1e-5)
    queries = lmkiln.embed(searcher, TEXTS, prompt_name="query")
    np.testing.assert_allclose(queries, model.encode_query(TEXTS), atol=1e-5)
    (printed,) = kiln.here("embed", searcher, "--text", TEXTS[0], "--prompt-name", "document").rows
    np.testing.assert_allclose(printed, model.encode_document(TEXTS[0]), atol=1e-5)


def test_a_table_gives_a_vector_for_each_row(kiln, searcher, write_rows):
    write_rows(kiln.folder / "rows.jsonl", [{"id": 1, "body": text} for text in TEXTS])
    found = lmkiln.embed(searcher, input=kiln.folder / "rows.jsonl", data={"column": "body"})
    np.testing.assert_allclose(found, lmkiln.embed(searcher, TEXTS), atol=1e-6)
    assert lmkiln.embed(searcher, []).shape == (0, 32)


@pytest.mark.parametrize("pooling", ["cls", ("lasttoken", "max"), ("mean_sqrt_len_tokens", "weightedmean")])
def test_any_pooling_and_dense_layers_are_kept(tmp_path, plain_bert, pairs, write_rows, pooling):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    pooled = modules.Pooling(32, pooling)
    steps = [modules.Transformer(str(plain_bert)), pooled, modules.Dense(pooled.get_embedding_dimension(), 16)]
    base = SentenceTransformer(modules=steps, prompts={"any": "find "}, default_prompt_name="any", truncate_dim=12)
    base.save(str(tmp_path / "base"), create_model_card=False)
    data = write_rows(tmp_path / "train.jsonl", pairs(40))
    options = {"base": tmp_path / "base", "budget": "1steps", "optimizer.lr": 1e-12, "lora.rank": 2}
    run = train_here("embed", data, **options, out=tmp_path / "run")
    texts = TEXTS[:3]
    np.testing.assert_allclose(stock(run / "model").encode(texts), base.encode(texts), atol=1e-5)
    np.testing.assert_allclose(lmkiln.embed(run, texts), base.encode(texts), atol=1e-5)


def test_evaluate_equals_pytrec_eval(kiln, searcher, pairs, write_rows):
    pytrec_eval = pytest.importorskip("pytrec_eval")
    test = pairs(30, 1)
    test += [{"question": test[0]["question"], "passage": test[1]["passage"]}]
    passages = [row["passage"] for row in [*pairs(100, 2), *test[:-1]]]
    write_rows(kiln.folder / "test.jsonl", test)
    write_rows(kiln.folder / "corpus.jsonl", [{"text": text} for text in [passages[0], *passages[:-1]]])
    finished = kiln.here("evaluate", searcher, "test.jsonl", "--corpus", "corpus.jsonl", "--json")
    assert "corpus lacks: 1." in finished.stderr and "repeats or have no text: 1." in finished.stderr
    assert finished.json["passages"] == 130

    relevance = {row["question"]: {} for row in test}
    for row in test:
        relevance[row["question"]][row["passage"]] = 1
    judge = pytrec_eval.RelevanceEvaluator(relevance, {"ndcg_cut.10", "recip_rank", "recall.1,10"})
    names = {
        "ndcg_at_10": "ndcg_cut_10",
        "mrr_at_10": "recip_rank",
        "recall_at_1": "recall_1",
        "recall_at_10": "recall_10",
    }
    for prefix, folder in (("", searcher / "model"), ("base_", searcher.parent / "base")):
        model = stock(folder)
        best = model.similarity(model.encode_query(list(relevance)), model.encode_document(passages)).topk(10)
        found = zip(relevance, best.indices.tolist(), best.values.tolist(), strict=True)
        judged = judge.evaluate({x: {passages[n]: y for n, y in zip(ns, ys, strict=True)} for x, ns, ys in found})
        for ours, theirs in names.items():
            assert finished.json[prefix + ours] == pytest.approx(np.mean([each[theirs] for each in judged.values()]))
    assert finished.json["ndcg_at_10"] > finished.json["base_ndcg_at_10"]

    alone = kiln.here("evaluate", searcher, "test.jsonl", "--base", "none", "--json").json
    assert alone["passages"] == 30 and "base_ndcg_at_10" not in alone
    assert "ndcg_at_10" in kiln.here("evaluate", searcher.parent / "base", "test.jsonl", "--json").json


def test_a_run_whose_base_is_gone_is_still_evaluated(kiln, searcher):
    run = shutil.copytree(searcher, kiln.folder / "run")
    config = (run / "run.toml").read_text(encoding="utf-8")
    (run / "run.toml").write_text(config.replace('base"', 'gone"'), encoding="utf-8")
    finished = kiln.here("evaluate", run, searcher.parent / "train.jsonl", "--data.limit", "20", "--json")
    assert "can't be compared" in finished.stderr and "base_ndcg_at_10" not in finished.json


def test_the_micro_batch_changes_nothing_and_a_stopped_run_goes_on_exactly(kiln, searcher, monkeypatch):
    from lmkiln.training.loop import Trainer

    config = ["train", "--config", searcher / "run.toml"]
    kiln.here(*config, "--micro-batch-tokens", "200", "--out", "parted")
    assert_close_runs(kiln.folder / "parted", searcher, 1e-2)

    step = Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda trainer: step(trainer) if trainer.state.step < 25 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train_here("embed", config=searcher / "run.toml", out=kiln.folder / "run")
    assert "Resuming from step 20" in kiln.here("resume", "run").stderr
    assert_same_run(kiln.folder / "run", searcher)


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_train_as_one_does(kiln, searcher, parallel):
    ranks = ["--launcher", "local", "--processes", "2", "--parallel", parallel]
    kiln("train", "--config", searcher / "run.toml", *ranks, "--out", "two")
    assert_close_runs(kiln.folder / "two", searcher, 1e-2)
    np.testing.assert_allclose(lmkiln.embed(kiln.folder / "two", TEXTS), lmkiln.embed(searcher, TEXTS), atol=1e-2)


@pytest.mark.slow
def test_the_card_runs(kiln, searcher):
    assert "tensor" in assert_card_runs(kiln, searcher)


def test_plain_text_alone_trains_a_new_model(kiln):
    write_lines(kiln.folder / "text.txt", sentences(600))
    small = ["--model.layers", "1", "--model.width", "32", "--data.length", "64", "--batch-tokens", "512"]
    said = kiln.here("train", "embed", "text.txt", *small, "--budget", "30steps", "--out", "run").stderr
    assert "a few words of each passage stand in" in said
    losses = [row["loss"] for row in metrics(kiln.folder / "run")]
    assert np.mean(losses[-10:]) < np.mean(losses[:5])
    vectors = lmkiln.embed(kiln.folder / "run", TEXTS)
    np.testing.assert_allclose(vectors, stock(kiln.folder / "run/model").encode(TEXTS), atol=1e-5)


def test_pairs_with_scores_are_learnt(kiln, plain_bert, pairs):
    rows = ["sentence1,sentence2,score"]
    for first, second in zip(pairs(300), pairs(300, 1), strict=True):
        shared = set(first["question"][9:-1].split()) & set(second["passage"][:-1].split())
        rows.append(f"{first['question']},{second['passage']},{len(shared) * 100}")
    write_lines(kiln.folder / "scored.csv", rows)
    options = ["--base", plain_bert, "--budget", "30steps", "--batch-tokens", "512", "--optimizer.lr", "3e-3"]
    assert "valid_spearman" in kiln.here("train", "embed", "scored.csv", *options, "--out", "run", "--json").json
    scores = kiln.here("evaluate", "run", "scored.csv", "--json").json
    assert scores["examples"] == 300 and scores["spearman"] > scores["base_spearman"] + 0.1


def test_a_decoder_gives_its_last_state(tmp_path, reference, pairs, write_rows):
    data = write_rows(tmp_path / "train.jsonl", pairs(40))
    run = train_here("embed", data, base=reference, budget="2steps", prompts={"query": "Q: "}, out=tmp_path / "run")
    model = stock(run / "model")
    assert model[1].pooling_mode == "lasttoken"
    texts = [TEXTS[0], TEXTS[2]]
    np.testing.assert_allclose(lmkiln.embed(run, texts, prompt_name="query"), model.encode_query(texts), atol=1e-4)


def test_mistakes_are_named(kiln, searcher, reference, text):
    def refusal(*arguments):
        return kiln.here(*arguments, status=2).stderr

    assert "Use `lmkiln embed`" in refusal("predict", searcher, "--text", "a")
    assert "It has: document, query" in refusal("embed", searcher, "--text", "a", "--prompt-name", "passage")
    assert "also an input" in refusal("embed", searcher, "--input", text, "--output", text)
    assert "--base is for embeddings" in refusal("evaluate", reference, text, "--base", reference)
    with pytest.raises(lmkiln.InputError, match="Input 2 is 7"):
        lmkiln.embed(searcher, ["a", 7])

    base = shutil.copytree(searcher.parent / "base", kiln.folder / "base")
    listed = read_json(base / "modules.json")
    (base / "modules.json").write_text(json.dumps([*listed, {"type": "my.Module", "path": ""}]), encoding="utf-8")
    assert "unsupported: Transformer, Pooling, Normalize, my.Module" in refusal("train", "embed", text, "--base", base)


def test_the_server_gives_the_same_vectors(serve, searcher, browser):
    server = serve(searcher)
    wanted = lmkiln.embed(searcher, TEXTS[:3])
    for options in ({}, {"encoding_format": "float"}):  # The client asks for base64 unless it is told not to.
        found = server.openai.embeddings.create(model="run", input=TEXTS[:3], **options)
        assert np.allclose([each.embedding for each in found.data], wanted, atol=1e-5) and found.usage.total_tokens > 24
    page = page_of(browser, server)
    page.get_by_label("Second text").fill(TEXTS[3])
    query = lmkiln.embed(searcher, TEXTS[0], prompt_name="query")[0]
    passage = lmkiln.embed(searcher, TEXTS[3], prompt_name="document")[0]
    cosine = query @ passage / np.linalg.norm(query) / np.linalg.norm(passage)
    assert try_on(page, TEXTS[0]).inner_text() == f"Similarity {cosine:.3f}"


def test_a_loaded_model_gives_the_same_vectors(searcher):
    model = lmkiln.load(searcher)
    for prompt_name in ("query", "document"):
        wanted = lmkiln.embed(searcher, TEXTS, prompt_name=prompt_name)
        assert np.array_equal(model.embed(TEXTS, prompt_name=prompt_name), wanted)


def test_an_onnx_export_gives_the_finished_vector(plain_bert, tmp_path):
    import onnxruntime

    model = stock(plain_bert)
    model.save(str(tmp_path / "model"), create_model_card=False)
    lmkiln.export(tmp_path / "model", to="onnx", out=tmp_path / "onnx")
    texts = TEXTS[:3]
    inputs = model.tokenizer(texts, padding=True, truncation=True, return_tensors="np")
    (vectors,) = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").run(["sentence_embedding"], dict(inputs))
    np.testing.assert_allclose(vectors, model.encode(texts), atol=1e-4)
    np.testing.assert_allclose(lmkiln.embed(tmp_path / "onnx", texts), vectors, atol=1e-4)
