"""A loaded model gives what the functions give, and no longer needs its weights' file."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import sentences

import lmkiln

TEXTS = [line.partition(" ")[2] for line in sentences(4, seed=7)]


@pytest.mark.parametrize(
    ("name", "method", "options"),
    [
        ("classifier", "predict", {"probabilities": True}),
        ("encoder", "predict", {}),
        ("reference", "generate", {"seed": 3, "max_new_tokens": 5}),
        ("chatter", "generate", {"greedy": True, "max_new_tokens": 5}),
        ("translator", "generate", {"target_language": "fr"}),
    ],
)
def test_it_answers_as_the_function_does(request, tmp_path, name, method, options):
    run = request.getfixturevalue(name)
    folder = shutil.copytree(run / "model", tmp_path / "model")
    model = lmkiln.load(folder, device="cpu")
    (folder / "model.safetensors").rename(tmp_path / "moved")
    wanted = getattr(lmkiln, method)(run, TEXTS, **options, device="cpu")
    with ThreadPoolExecutor(3) as threads:
        for found in threads.map(lambda _: getattr(model, method)(TEXTS, **options), range(3)):
            assert np.array_equal(found, wanted)


def test_one_call_leaves_nothing_to_the_next(chatter):
    model = lmkiln.load(chatter)
    options = {"greedy": True, "max_new_tokens": 8}
    plain = model.generate("Say cat", chat=False, **options)
    assert model.generate("Say cat", **options) == "The cat."
    assert model.generate("Say cat", chat=False, **options) == plain


def test_the_wrong_method_names_the_right_one(reference, classifier):
    with pytest.raises(lmkiln.InputError, match="Use `lmkiln generate`"):
        lmkiln.load(reference).predict("A text")
    with pytest.raises(lmkiln.InputError, match="needs a decoder"):
        lmkiln.load(classifier).generate("A text")
