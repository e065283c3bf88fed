"""`lmkiln serve` in a process of its own, with OpenAI's client and a real browser."""

import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from playwright.sync_api import expect
from servers import MARKUP, page_of, try_on
from support import ANIMALS, posix_only, sentences, toy_pairs, wait_until

import lmkiln

pytestmark = posix_only
TEXTS = sentences(32, seed=9)


def test_a_classifier_batches_its_clients_and_refuses_what_it_must(serve, classifier, browser, kiln):
    server = serve(classifier, "--max-request", "100kB", key="sésame".encode().hex())
    assert server.url.startswith("http://127.0.0.1:")
    labels = lmkiln.predict(classifier, TEXTS)
    assert server.predict([*TEXTS, ""]) == [*labels, None]
    (found,), (wanted,) = (
        server.predict(TEXTS[0], probabilities=True),
        lmkiln.predict(classifier, TEXTS[0], probabilities=True),
    )
    assert found["probabilities"] == pytest.approx(wanted["probabilities"], abs=1e-5)

    # While a large request keeps the model busy, others join its batches, and a bad one fails alone.
    with ThreadPoolExecutor(18) as clients:
        large = clients.submit(server.predict, TEXTS * 60)
        bad = clients.submit(server.predict, [["a", "b", "c"]], status=400)
        assert list(clients.map(server.predict, TEXTS)) == [[label] for label in labels]
    assert large.result() == labels * 60 and "has 3 texts" in bad.result()

    assert "no option output" in server.predict("a", status=400, output=str(kiln.folder / "written"))
    assert "2,048 inputs" in server.predict(["a"] * 2049, status=413)
    assert "100,000 bytes" in server.predict("a" * 200_000, status=413)
    assert server.http.post("/predict", content=iter([b" " * 60_000] * 2)).status_code == 413
    for content in (b"{", b'{"inputs": 7}', b'{"inputs": "\\ud800"}', b'{"inputs": [{"a": 1}]}', b"[" * 5000):
        assert server.http.post("/predict", content=content).status_code == 400
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:  # The body is never sent.
        key = server.http.headers["Authorization"]
        connection.sendall(f"POST /predict HTTP/1.1\r\nHost: a\r\nAuthorization: {key}\r\n".encode())
        connection.sendall(b"Content-Length: 9000000000\r\n\r\n")
        assert b" 413 " in connection.recv(100)
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="Use /predict"):
        server.openai.completions.create(model="run", prompt="a")
    assert (
        "Give another --host or --port"
        in kiln.here("serve", classifier, "--port", server.http.base_url.port, status=2).stderr
    )

    page = page_of(browser, server)
    page.get_by_label("API key").fill("sésame".encode().hex())
    page.keyboard.press("Enter")
    expect(try_on(page, "The cat sees the dog at night.").locator("b")).to_have_text("night")
    assert page.locator("meter").count() == 2


def test_a_chat_model_answers_openais_client(serve, chatter, browser):
    server = serve(chatter)
    assert [model.id for model in server.openai.models.list()] == ["run"]

    def ask(*turns, **options):
        messages = [{"role": ("user", "assistant")[number % 2], "content": x} for number, x in enumerate(turns)]
        return server.openai.chat.completions.create(model="run", messages=messages, temperature=0, **options)

    with ThreadPoolExecutor(5) as clients:
        answers = list(clients.map(ask, [f"Say {animal}" for animal in ANIMALS]))
    assert [each.choices[0].message.content for each in answers] == [f"The {animal}." for animal in ANIMALS]
    assert answers[0].choices[0].finish_reason == "stop"
    assert ask("Say owl", "The owl.", [{"type": "text", "text": "Again"}]).choices[0].message.content == "The owl."
    *chunks, last = ask("Say cat", stream=True, stream_options={"include_usage": True})
    pieces = [chunk.choices[0].delta.content for chunk in chunks]
    assert "".join(pieces) == "The cat." and len(pieces) > 2 and last.usage == answers[0].usage
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert "".join(chunk.choices[0].delta.content for chunk in ask("Say cat", stream=True, stop="e cat.")) == "Th"
    cut = ask("Say cat", max_tokens=1, n=2)
    assert [each.finish_reason for each in cut.choices] == ["length"] * 2 and cut.usage.completion_tokens == 2
    for options in ({"logprobs": True}, {"max_tokens": 5000}, {"top_p": 3}):
        with pytest.raises(openai.BadRequestError):
            ask("Say cat", stream=True, **options)
    for headers in ({"Origin": "https://example.org"}, {"Host": "example.org"}):
        assert server.http.get("/v1/models", headers=headers).status_code == 403

    page = page_of(browser, server)
    for text in ("Say fox", "Again", MARKUP):
        try_on(page, text)
    assert page.locator("#turns > div").all_inner_texts()[:5] == ["Say fox", "The fox.", "Again", "The fox.", MARKUP]


def test_work_stops_when_its_client_leaves_and_a_full_queue_is_refused(serve, reference):
    server = serve(reference, "--max-queue", "2", "--max-new-tokens", "1000000")
    prompts = ["1: The", "The cat sees"]
    options = {"model": "run", "temperature": 0}
    wanted = lmkiln.generate(reference, prompts, greedy=True, max_new_tokens=50)
    found = server.openai.completions.create(**options, prompt=prompts, max_tokens=50).choices
    assert [prompt + each.text for prompt, each in zip(prompts, found, strict=True)] == wanted

    # This model never ends a text when it is greedy, so the request would take an hour.
    endless = server.openai.completions.create(**options, prompt="1: The", max_tokens=10**6, stream=True)
    next(endless)
    batches = server.health["batches"]
    with ThreadPoolExecutor(2) as clients:
        waiting = [
            clients.submit(server.predict, x, greedy=True, max_new_tokens=n)
            for x, n in zip(prompts, (50, 50), strict=True)
        ]
        wait_until(lambda: server.health["waiting"] == 2)
        assert "Too many" in server.predict("a", status=429)
        endless.close()
        assert [prompt + each.result()[0] for prompt, each in zip(prompts, waiting, strict=True)] == wanted
    assert server.health["batches"] == batches + 1

    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/completions", json={**options, "prompt": "1: The", "max_tokens": 10**6}, timeout=0.5)
    wait_until(lambda: not server.health["running"], seconds=20)


def test_an_exported_translator_offers_its_languages(serve, translator, browser, tmp_path):
    lmkiln.export(translator, to="ctranslate2", out=tmp_path / "fast")
    server = serve(tmp_path / "fast")
    pairs = toy_pairs(3, seed=5)
    assert server.predict(pairs["en"], target_language="fr") == pairs["fr"]
    assert "several directions" in server.predict("a", status=400)
    asked = {"model": "fast", "prompt": pairs["en"][0], "extra_body": {"target_language": "de"}}
    assert server.openai.completions.create(**asked).choices[0].text == pairs["de"][0]
    page = page_of(browser, server)
    for language in ("de", "fr"):
        page.get_by_label("Language").select_option(f"en to {language}")
        expect(try_on(page, pairs["en"][0])).to_have_text(pairs[language][0])
