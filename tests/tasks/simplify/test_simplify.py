import random

import pytest
from servers import page_of, try_on
from support import assert_card_runs, read_json, sentences, train_here, write_lines

import lmkiln
from lmkiln.data.tokenizers.controls import calibrated, calibration_from

SOURCES = [line.partition(" ")[2] for line in sentences(40, seed=30)]


def write_simplifications(folder, stem, count, seed):
    """Each sentence keeps its first two words, five words, or all."""
    sources = [line.partition(" ")[2] for line in sentences(count, seed)]
    choose = random.Random(seed).choice
    targets = [" ".join(line[:-1].split()[: choose([2, 5, 9])]) + "." for line in sources]
    write_lines(folder / f"{stem}.complex", [line.replace(".", " .") for line in sources])
    write_lines(folder / f"{stem}.simple", [line.replace(".", " .") for line in targets])


@pytest.fixture(scope="session")
def simplifier(made_once):
    def make(kiln):
        write_simplifications(kiln.folder, "train", 700, 0)
        write_lines(kiln.folder / "valid.complex", SOURCES)
        write_lines(kiln.folder / "one", [" ".join(line.split()[:5]) + "." for line in SOURCES])
        write_lines(kiln.folder / "two", [" ".join(line.split()[:5]) + "!" for line in SOURCES])
        options = ["--source", "train.complex", "--target", "train.simple", "--language", "pt", "--data.detokenize"]
        options += ["--valid-source", "valid.complex", "--valid-references", "one", "two", "--out", "run"]
        options += ["--model.layers", "1", "--model.width", "64", "--batch-tokens", "512", "--budget", "250steps"]
        (kiln.folder / "stderr").write_text(kiln.here("train", "simplify", *options).stderr, encoding="utf-8")

    return made_once("simplifier", make) / "run"


def test_the_length_control_works_without_any_word_list(kiln, simplifier):
    hidden = "import sys; sys.modules.update(spacy=None, wordfreq=None); from lmkiln.cli import main; sys.exit(main())"
    assert (
        kiln("generate", simplifier, "--prompt", SOURCES[0], "--control.length", "1", program=["-c", hidden]).stdout
        == SOURCES[0] + "\n"
    )
    for wanted in (0.25, 0.6, 1.0):
        outputs = lmkiln.generate(simplifier, SOURCES, control={"length": wanted})
        assert len("".join(outputs)) / len("".join(SOURCES)) == pytest.approx(wanted, abs=0.1)


def test_the_searched_controls_are_the_models_defaults(kiln, simplifier):
    summary = read_json(simplifier / "summary.json")
    folder = simplifier.parent
    assert read_json(simplifier / "model/framing.json")["frames"][0]["controls"] == summary["controls"]
    assert list(summary["controls"]) == ["length", "levenshtein", "word_rank"]
    assert "no parser for pt" in (folder / "stderr").read_text(encoding="utf-8")
    files = {"source": folder / "valid.complex", "references": [folder / "one", folder / "two"]}
    scores = lmkiln.evaluate(simplifier, **files)
    assert scores["sari"] > lmkiln.evaluate(simplifier, **files, control={"length": 1})["sari"] + 10
    assert {"fkgl", "bleu", "compression", "copies"} <= set(scores) and summary["valid_sari"] > 50
    assert assert_card_runs(kiln, simplifier, SOURCES[0]) == lmkiln.generate(simplifier, SOURCES[0])


def test_a_simplifier_decodes_as_its_controls_were_tuned(simplifier):
    unseen = ["By the mill a purple zebra quietly counts nine umbrellas.", "Hill owl river the the sees.", *SOURCES]
    assert lmkiln.generate(simplifier, unseen) == lmkiln.generate(simplifier, unseen, greedy=True)
    assert read_json(simplifier / "model/framing.json")["frames"][0]["beams"] == 1
    assert read_json(simplifier / "model/generation_config.json")["num_beams"] == 1


def test_lengths_are_calibrated_by_what_the_tokens_really_give(simplifier):
    calibration = calibration_from({0.7: 0.8, 0.25: 0.5, 0.5: 0.7, 0.6: 0.81, 1.0: 0.95}, 0.7)
    found = [calibrated(length, calibration) for length in (0.1, 0.4, 0.6, 0.8, 1.0)]
    assert found == pytest.approx([0, 0.15, 0.375, 0.7, 1.05])
    assert calibration_from({0.7: 0.9, 0.25: 0.9, 1.0: 0.88}, 0.7) == []
    assert dict(read_json(simplifier / "model/framing.json")["frames"][0]["calibration"])[1.0] == pytest.approx(1)


def test_wrong_controls_are_refused(simplifier, reference):
    for model, control, told in [
        (simplifier, {"length": 2.5}, "less than or equal to 2"),
        (simplifier, {"word_rank": -1}, "greater than or equal to 0"),
        (simplifier, {"depth": 1}, "Its controls are --control.length"),
        (reference, {"length": 1}, "for an encoder-decoder"),
    ]:
        with pytest.raises(lmkiln.InputError, match=told):
            lmkiln.generate(model, "The cat", control=control)


def test_controls_are_measured_once_with_a_parser_given_by_path(tmp_path, capsys):
    import spacy

    parser = spacy.blank("es")
    parser.add_pipe("parser").add_label("dep")
    parser.initialize()
    parser.to_disk(tmp_path / "parser")
    write_simplifications(tmp_path, "train", 20, 3)
    options = {"source": tmp_path / "train.complex", "target": tmp_path / "train.simple", "budget": "2steps"}
    options |= {"control": {"parser": tmp_path / "parser", "length": 0.7}}
    for number, size in enumerate((300, 320)):
        run = train_here("simplify", **options, language="es", vocab_size=size, out=tmp_path / str(size))
        told = capsys.readouterr().err
        assert ("[measuring the controls]" in told) == (number == 0) and "--data.detokenize undoes it" in told
    controls = read_json(run / "summary.json")["controls"]
    assert len(controls) == 4 and controls["length"] == 0.7
    with pytest.raises(lmkiln.InputError, match="not a dependency parser for fr"):
        train_here("simplify", **options, language="fr", out=tmp_path / "wrong")


def test_the_servers_page_has_sliders(serve, simplifier, browser):
    page = page_of(browser, serve(simplifier))
    text = "The big cat sees the old dog in the garden."
    for length in (0.5, 1.0):
        page.get_by_label("length").fill(f"{length:g}")
        with page.expect_request("**/predict") as sent:
            shown = try_on(page, text)
        assert sent.value.post_data_json["control"]["length"] == length
        assert shown.inner_text() == lmkiln.generate(simplifier, text, control={"length": length})


def test_near_copies_are_dropped_from_training_only(tmp_path):
    copies = [{"complex": line, "simple": line} for line in SOURCES[:10]]
    near = [{"complex": line, "simple": line[:-1] + "!"} for line in SOURCES[10:15]]
    rewrites = [{"complex": line, "simple": line.split()[0]} for line in SOURCES[15:35]]
    valid = [{"complex": line, "simple": line} for line in SOURCES[35:]]
    options = {"language": "pt", "model": {"layers": 1, "width": 32}, "budget": "2steps", "out": tmp_path / "run"}
    run = train_here("simplify", copies + near + rewrites, valid=valid, data={"least_change": 0.15}, **options)
    summary = read_json(run / "summary.json")
    assert (summary["ledger"]["kept"], summary["ledger"]["dropped"]) == (20, {"near_copy": 15})
    assert summary["controls"]["length"] > 0.75
