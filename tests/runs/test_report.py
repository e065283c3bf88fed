import json

import pytest
from support import metrics, read_json, write_lines

import lmkiln
from lmkiln.config.units import format_count

HOSTILE = '</td></table><script>document.title="taken"</script><img src=x onerror="document.title=1"> &amp; नमस्ते'


def opened(browser, file, width=1200):
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())
    assert requests == [file.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


def append(file, **row):
    with file.open("a", encoding="utf-8") as lines:
        print(json.dumps(row), file=lines)


def test_a_run_ends_with_a_page_of_all_that_it_did(browser, reference):
    page = opened(browser, reference / "report.html")
    summary = read_json(reference / "summary.json")
    shown = page.inner_text("body")
    for wanted in (
        f"{summary['valid_loss']:.4g}",
        "Learning rate",
        "Throughput",
        "Memory",
        "grows with the budget",
        "Held out",
    ):
        assert wanted in shown
    assert page.locator(".by-time polyline").first.get_attribute("points").count(",") == 40
    assert page.is_visible(".by-time") and not page.is_visible(".by-tokens")
    page.click("text=Against tokens")
    assert page.is_visible(".by-tokens") and not page.is_visible(".by-time")


@pytest.mark.parametrize("width", [1200, 340])
def test_users_text_stays_text_in_a_comparison(browser, copied_run, reference, width):
    run = copied_run.rename(copied_run.with_name("a&lt;b' onx=" + "y" * 90))
    append(run / "history.jsonl", step=40, sample=HOSTILE + "x" * 500)
    append(run / "history.jsonl", step=40, resumed=2)
    append(run / "notices.jsonl", step=3, text=HOSTILE)
    lmkiln.report(run, reference, out=run / "both.html")
    page = opened(browser, run / "both.html", width)
    page.click("summary")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    shown = page.inner_text("body")
    assert shown.count(HOSTILE) == 2 and run.name in shown and "on 2 processes" in shown
    assert page.title() == "2 runs - lmkiln" and not page.locator("script, img").count()


@pytest.mark.parametrize("is_finished", [True, False])
def test_the_metrics_of_a_users_own_task_are_shown_as_text(browser, copied_run, is_finished):
    config = copied_run / "run.toml"
    config.write_bytes(config.read_bytes().replace(b'"causal"', b'"mine.py:Mine"'))
    rows = metrics(copied_run)
    for row, f1 in ((rows[19], 12.5), (rows[39], 87.25)):
        row |= {"valid_loss": 2.0, "valid_f1": f1, "valid_time": 7, f"valid_{HOSTILE}": 1}
    write_lines(copied_run / "metrics.jsonl", map(json.dumps, rows))
    summary = copied_run / "summary.json"
    if is_finished:
        write_lines(summary, [json.dumps(read_json(summary) | rows[39])])
    else:
        summary.unlink()
    lmkiln.report(copied_run)
    page = opened(browser, copied_run / "report.html")
    figures = dict(zip(page.locator("dt").all_inner_texts(), page.locator("dd").all_inner_texts(), strict=True))
    assert figures["F1"] == "87.25"
    assert figures["Validation time"] == "7"
    assert figures[f"Validation {HOSTILE}"] == "1"
    assert page.locator('.by-time svg[aria-label="F1"] circle').count() == 2
    assert not page.locator("script, img").count()


def test_a_live_run_of_a_million_steps_gives_a_small_page_with_every_event(kiln, copied_run):
    line = '{{"step": {0}, "tokens": {0}00, "seconds": {0}.5, "loss": {1}, "lr": 0.01{2}}}'.format
    lines = [line(n, 1 + 9 / n, "") for n in range(1, 10**6)]
    lines[777_776] = line(777_777, "null", ', "skipped": "non-finite"')
    write_lines(copied_run / "metrics.jsonl", [*lines, '{"step": 1000000, "tok'])
    (copied_run / "summary.json").unlink()
    kiln("report", copied_run)
    page = (copied_run / "report.html").read_text(encoding="utf-8")
    assert len(page) < 150_000 and "777,777</td><td>Skipped" in page and "not finished" in page and "Held out" in page


def test_status_says_how_far_a_run_has_come(kiln, reference):
    status = kiln("status", reference, "--json").json
    assert (status["state"], status["step"], status["loss"]) == ("finished", 40, metrics(reference)[-1]["loss"])
    assert "not a run folder" in kiln.refusal("report", kiln.folder)


def test_an_extended_runs_plan_tells_of_the_new_budget(kiln, copied_run):
    kiln.here("resume", copied_run, "--budget", "50steps")
    page = (copied_run / "report.html").read_text(encoding="utf-8")
    tokens = format_count(metrics(copied_run)[-1]["tokens"])
    assert f"<td>tokens</td><td>{tokens}</td><td>extended to 50steps; the choices below were made for 40steps" in page
    assert "The budget was changed from 40steps to 50steps." in page
