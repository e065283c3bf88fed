import json
import random

import pytest
from support import read_json, sentences, train_here, wait_until, write_lines

import lmkiln

WORDS = ["".join(random.Random(n).choices("abcdefghijklmnop", k=6)) for n in range(3000)]


def sentence(seed, shuffle=None):
    words = random.Random(seed).sample(WORDS, 9)
    if shuffle:
        random.Random(shuffle).shuffle(words)
    return " ".join(words).capitalize() + "."


@pytest.fixture(scope="session")
def embedder(made_once):
    """A real sentence-transformers model, for which a sentence is the bag of its words."""

    def make(kiln):
        import torch
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.modules import StaticEmbedding
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

        tokenizer = Tokenizer(models.WordLevel({x: n for n, x in enumerate(["?", *dict.fromkeys(WORDS)])}, "?"))
        tokenizer.normalizer = normalizers.Lowercase()
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        torch.manual_seed(0)
        SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=128)]).save(str(kiln.folder / "model"))

    return made_once("embedder", make) / "model"


def pairs_in(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def as_sets(file):
    return {frozenset([pair["complex"], pair["simple"]]) for pair in pairs_in(file)}


def test_it_keeps_paraphrases_and_nothing_else(kiln, tmp_path, embedder):
    first = [sentence(n) for n in range(300)] + [sentence(5, shuffle=1)]
    second = [
        sentence(1, 1),
        sentence(2, 1),
        sentence(3)[:-1] + " " + WORDS[0] + ".",
        sentence(4).replace(" ", "  ", 1),
        sentence(6, 1),
    ]
    write_lines(tmp_path / "text/a.txt", [" ".join(first)])
    write_lines(tmp_path / "text/b.txt", [line + "\n" for line in second])
    test_set = write_lines(tmp_path / "test.txt", [sentence(6).upper()])
    result = lmkiln.mine(tmp_path / "text", model=embedder, exclude=test_set, out=tmp_path / "pairs.jsonl")
    assert as_sets(tmp_path / "pairs.jsonl") == {frozenset([sentence(n), sentence(n, 1)]) for n in (1, 2)}
    assert result["pairs"] == 2 and result["rejected"]["contained"] and result["passages"]["excluded"] == 6
    assert result["passages"]["duplicate"] == 1 and result["passages"]["kept"] > 2.9 * 300
    told = kiln.here("mine", "text", "--model", embedder, "--same-document", "--distance", "0.1", "--language", "en")
    assert "Next: lmkiln train simplify pairs.jsonl --language en" in told.stdout
    assert as_sets(tmp_path / "pairs.jsonl") == {frozenset([sentence(n), sentence(n, 1)]) for n in (1, 2, 5, 6)}
    run = train_here(
        "simplify", tmp_path / "pairs.jsonl", budget="1steps", control={"parser": "none"}, out=tmp_path / "run"
    )
    assert read_json(run / "summary.json")["ledger"]["kept"] == 4


@pytest.mark.slow
def test_it_continues_after_a_kill_and_compresses_its_index(kiln, embedder):
    cache = kiln.use_own_cache()
    hidden = range(0, 9000, 100)
    write_lines(kiln.folder / "text.txt", [*map(sentence, range(9000)), *(sentence(n, 1) for n in hidden)])
    command = ["mine", "text.txt", "--data.documents", "line", "--model", embedder, "--memory", "1MB", "--json"]
    stall = "import lmkiln.cli, lmkiln.util.events as e, time\n"
    stall += "e.Reporter.progress = lambda _, x=None: x and time.sleep(99)\nlmkiln.cli.main()"
    running = kiln.start(*command, program=["-c", stall])
    wait_until(lambda: list(cache.glob("data/vectors-*/*.npy")))
    running.process.kill()
    running.process.communicate()
    assert not (kiln.folder / "pairs.jsonl").exists()
    finished = kiln(*command)
    assert "Continuing after 4,096" in finished.stderr and "PQ" in finished.json["index"]
    assert as_sets(kiln.folder / "pairs.jsonl") == {frozenset([sentence(n), sentence(n, 1)]) for n in hidden}


def test_bad_input_is_refused_and_nothing_is_overwritten(tmp_path, embedder):
    text = write_lines(tmp_path / "text.txt", ["Too short."])
    with pytest.raises(lmkiln.InputError, match="too few sentences"):
        lmkiln.mine(text, model=embedder, out=tmp_path / "pairs.jsonl")
    with pytest.raises(lmkiln.InputError, match="is also an input"):
        lmkiln.mine(text, model=embedder, out=text)
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


@pytest.mark.network
def test_the_default_english_model_finds_a_real_paraphrase(tmp_path, published):
    published("sentence-transformers/all-MiniLM-L6-v2")
    pair = ["The physician advised him to stop smoking immediately.", "The doctor told him to quit smoking at once."]
    text = write_lines(
        tmp_path / "text.txt", [*pair, *sentences(1), "Paris is the capital city of France, on the Seine."]
    )
    lmkiln.mine(text, language="en", data={"documents": "line"}, distance=0.3, out=tmp_path / "pairs.jsonl")
    assert [[each["complex"], each["simple"]] for each in pairs_in(tmp_path / "pairs.jsonl")] == [pair]
