"""Times one call of a loaded model beside the transformers pipeline's, and the server with one client and sixteen.

python benchmarks/serving.py CLASSIFIER TEXTS.csv [--tagger MODEL] [--embedder MODEL] [--decoder MODEL]

The targets are a call that is no slower, and three times the throughput. The clients share the server's cores.
"""

import argparse
import asyncio
import itertools
import json
import re
import statistics
import subprocess
import time
from functools import partial

import transformers
from common import LMKILN, hardware, spread

import lmkiln

ROUNDS = 5
NEW_TOKENS = 16


def compare_calls(name, ours, theirs, texts):
    """The two take turns at each text, so that both meet the same drift in the machine's speed."""
    seconds = ([], [])
    for text in texts:
        for call, taken in zip((ours, theirs), seconds, strict=True):
            start = time.perf_counter()
            call(text)
            taken.append(time.perf_counter() - start)
    mine, peers = (1000 * statistics.median(taken) for taken in seconds)
    print(f"{name}: {mine:.2f} ms a call, against {peers:.2f} ms: {mine / peers:.2f} of the time", flush=True)


async def requests_a_second(port, texts, clients, seconds):
    """Each client sends one text at a time, on a bare connection that takes little of the CPU."""
    answered = 0

    async def client():
        nonlocal answered
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while time.perf_counter() < start + seconds:
            body = json.dumps({"inputs": next(texts)}).encode()
            writer.write(
                b"POST /predict HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            answered += 1
        writer.close()

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return answered / (time.perf_counter() - start)


def compare_clients(model, texts, seconds):
    with subprocess.Popen([*LMKILN, "serve", model, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r":(\d+)/\. ", line)))
            rounds = [
                [asyncio.run(requests_a_second(port, itertools.cycle(texts), count, seconds)) for count in (1, 16)]
                for _ in range(ROUNDS)
            ]
        finally:
            server.terminate()
    one, sixteen = map(statistics.median, zip(*rounds, strict=True))
    ratios = [many / alone for alone, many in rounds]
    print(f"Requests a second: {one:.0f} for one client, {sixteen:.0f} for sixteen: {spread(ratios, '.1f')} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classifier", help="a model folder or a Hub name")
    parser.add_argument("texts", help="a table with a text column")
    parser.add_argument("--tagger")
    parser.add_argument("--embedder")
    parser.add_argument("--decoder")
    parser.add_argument("--seconds", type=float, default=2, help="of each round")
    arguments = parser.parse_args()
    print(hardware(), flush=True)
    transformers.logging.set_verbosity_error()
    texts = [record["text"] for record in lmkiln.records(arguments.texts, data={"limit": 3000})][::10]

    pipeline = transformers.pipeline
    name = arguments.classifier
    compare_calls("Classifier", lmkiln.load(name).predict, pipeline("text-classification", name), texts)
    if name := arguments.tagger:
        peer = pipeline("token-classification", name, aggregation_strategy="first")
        compare_calls("Tagger", lmkiln.load(name).predict, peer, texts[:100])
    if name := arguments.embedder:
        compare_calls("Embedder", lmkiln.load(name).embed, pipeline("feature-extraction", name), texts)
    if name := arguments.decoder:
        ours = partial(lmkiln.load(name).generate, greedy=True, max_new_tokens=NEW_TOKENS)
        peer = partial(pipeline("text-generation", name), do_sample=False, max_new_tokens=NEW_TOKENS)
        compare_calls("Decoder", ours, peer, texts[:20])
    compare_clients(arguments.classifier, texts, arguments.seconds)


if __name__ == "__main__":
    main()
