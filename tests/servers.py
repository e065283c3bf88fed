"""Runs `lmkiln serve`, and tries its page."""

import re
import threading
from functools import cached_property

import httpx
import pytest
from playwright.sync_api import expect

MARKUP = '<img src=x onerror="document.title=1"><b>😀'


class Server:
    """A `lmkiln serve` process on a free port, with clients for it."""

    def __init__(self, running, key):
        self.running = running
        log = ""
        while not (found := re.search(r"at (http://\S+)/\. ", log)):
            line = running.process.stderr.readline().decode()
            assert line, log
            log += line
        self.url = found[1]
        self.log = []
        self._reader = threading.Thread(target=lambda: self.log.extend(running.process.stderr), daemon=True)
        self._reader.start()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)
        self._key = key

    @cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key or "none", max_retries=0)

    def predict(self, inputs, status=200, **options):
        response = self.http.post("/predict", json={"inputs": inputs, **options})
        assert response.status_code == status, response.text
        return response.json()["outputs"] if status == 200 else response.json()["error"]["message"]

    @property
    def health(self):
        return self.http.get("/health").json()

    def stop(self):
        self.running.process.terminate()
        assert self.running.process.wait(20) == 143
        self._reader.join()
        assert b"Traceback" not in b"".join(self.log)


def page_of(browser, server):
    page = browser.new_page(viewport={"width": 400, "height": 700})
    page.on("request", lambda request: request.url.startswith(server.url) or pytest.fail(request.url))
    page.goto(server.url)
    return page


def try_on(page, text):
    page.get_by_label("Text", exact=True).fill(text)
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_role("button", name="Run")).to_be_enabled(timeout=60_000)
    assert not page.locator("img").count() and page.title().endswith("lmkiln")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    return page.locator("#result")
