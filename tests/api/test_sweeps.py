"""A sweep runs each combination, survives a kill, and names the best."""

import pandas as pd
import pytest
from support import TINY, TINY_OPTIONS, read_json, reviews, sentences, train_here, wait_until, weights, write_lines

import lmkiln


def test_a_killed_sweep_goes_on_and_each_run_is_the_one_that_train_makes(kiln, text):
    command = ["sweep", "causal", text, *TINY, "--budget", "12steps", "--checkpoint-every", "2steps"]
    command += ["--optimizer.lr", "1e-5,1e-2", "--seed", "0", "--seed", "1", "--launcher", "inline", "--json"]
    running = kiln.start(*command)
    wait_until(lambda: list(kiln.folder.glob("runs/*/lr-1e-5_seed-1/checkpoints/step-*")))
    running.process.kill()
    running.process.communicate()
    (first,) = kiln.folder.glob("runs/*/lr-1e-5_seed-0/summary.json")
    written = first.stat().st_mtime_ns

    result = kiln.here(*command).json
    assert first.stat().st_mtime_ns == written
    assert [row["settings"] for row in result["runs"]] == [
        {"optimizer.lr": rate, "seed": seed} for rate in (1e-5, 1e-2) for seed in (0, 1)
    ]
    scores = {row["run"]: read_json(kiln.folder / row["run"] / "summary.json") for row in result["runs"]}
    assert result["by"] == "bits_per_byte" and "lr-1e-2" in result["best"]
    assert result["best"] == min(scores, key=lambda run: scores[run]["valid_bits_per_byte"])
    options = {"budget": "12steps", "optimizer.lr": 1e-5, "seed": 1, "out": kiln.folder / "alone"}
    assert weights(kiln.folder / result["runs"][1]["run"]) == weights(
        train_here("causal", text, **TINY_OPTIONS, **options)
    )

    reported = kiln.here("report", result["out"], "--json").json
    assert reported["best"] == result["best"]
    assert sorted(reported["runs"], key=str) == sorted(result["runs"], key=str)
    page = (kiln.folder / result["report"]).read_text(encoding="utf-8")
    assert "<th>--optimizer.lr</th>" in page and "<th>--seed</th>" in page and "<th>--budget</th>" not in page
    assert f"Best by bits_per_byte: {result['best']}" in kiln.here("report", result["out"]).stdout


def test_a_combination_that_fails_is_a_result_and_data_may_come_from_memory(tmp_path):
    frame = pd.read_csv(write_lines(tmp_path / "rows.csv", reviews(80)))
    options = {**TINY_OPTIONS, "budget": "2steps", "launcher": "inline", "out": tmp_path / "sweep"}
    result = lmkiln.sweep("classify", frame, **options, data={"limit": [60, 80, 1]}, optimizer={"betas": [0.9, 0.95]})
    assert [row["state"] for row in result["runs"]] == ["finished", "finished", "failed"]
    assert [row["settings"] for row in result["runs"]] == [{"data.limit": limit} for limit in (60, 80, 1)]
    assert result["runs"][2]["error"] and result["by"] == "accuracy"
    best = max(row["scores"]["accuracy"] for row in result["runs"][:2])
    assert read_json(f"{result['best']}/summary.json")["valid_accuracy"] == best
    reported = lmkiln.report(result["out"], out=tmp_path / "page.html")
    assert [row["settings"] for row in reported["runs"]] == [row["settings"] for row in result["runs"][:2]]
    with pytest.raises(lmkiln.InputError, match="Did you mean accuracy"):
        lmkiln.report(result["out"], by="acuracy")


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ([], "Nothing varies"),
        (["--seed", "0", "1"], "--seed 0,1"),
        (["--seed", "0,x"], "--seed: 'x' is not valid"),
        (["--batch-tokens", "4,096"], "without them"),
        (["--seed", ",".join(map(str, range(40))), "--patience", ",".join(map(str, range(40)))], "limit of 1,000"),
    ],
)
def test_every_combination_is_checked_before_any_work(kiln, words, told):
    write_lines(kiln.folder / "text.txt", sentences(50))
    assert told in kiln.here("sweep", "causal", "text.txt", *words, status=2).stderr
    assert not (kiln.folder / "runs").exists()
