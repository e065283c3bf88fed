import pytest
from support import write_lines

import lmkiln
from lmkiln.scoring.simplicity import fkgl, sari


def test_sari_equals_the_published_scorers(public_data):
    turk = public_data / "turkcorpus/test.truecase.detok"
    asset = public_data / "asset/asset.test"
    access = lmkiln.score(
        hypotheses=public_data / "simplification_outputs/ACCESS",
        sources=f"{turk}.orig",
        references=[f"{turk}.simp.{n}" for n in range(8)],
    )
    copied = lmkiln.score(
        hypotheses=f"{asset}.orig", sources=f"{asset}.orig", references=[f"{asset}.simp.{n}" for n in range(10)]
    )
    assert access["sari"] == pytest.approx(41.381013, abs=5e-6) and copied["sari"] == pytest.approx(20.7338, abs=5e-5)
    assert (copied["copies"], copied["compression"], copied["sari_add"], copied["sari_delete"]) == (1, 1, 0, 0)


def test_sari_by_hand():
    """Only single words and pairs exist. Added: c right of {c}, and "a c" wrong. Kept: a, wanted by one of two."""
    scores = sari(["A b"], ["a c"], [["a", "c"]])
    assert scores["sari_add"] == pytest.approx(100 / 4)
    assert scores["sari_keep"] == pytest.approx(100 * (2 / 3) / 4)
    assert scores["sari_delete"] == pytest.approx(100 * (0.8 + 1) / 4)


def test_fkgl_counts_sentences_words_and_syllables():
    text = "Dr. Watson opened the little window. It was a beautiful morning in the capital!"
    assert fkgl([text]) == pytest.approx(0.39 * 14 / 2 + 11.8 * 23 / 14 - 15.59)
    assert fkgl([""]) == fkgl(["Go."]) == 0


def test_the_command_gives_every_figure_and_needs_the_sources(kiln):
    for name, lines in {
        "in": ["A big dog ran.", "It rained."],
        "out": ["A dog.", "It rained."],
        "short": ["A"],
    }.items():
        write_lines(kiln.folder / name, lines)
    command = ["score", "--metric", "sari", "--hypotheses", "out", "--references", "out", "in"]
    scores = kiln.here(*command, "--sources", "in", "--json").json
    assert {"sari", "sari_add", "sari_keep", "sari_delete", "fkgl", "bleu"} <= set(scores)
    assert scores["copies"] == 0.5 and scores["compression"] == pytest.approx((6 / 14 + 1) / 2)
    assert "--sources" in kiln.refusal(*command) and "short has 1" in kiln.refusal(*command, "--sources", "short")
