"""What the routes share: they hand inputs to the queue, and wait for events for as long as the client stays."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel, ValidationError

from lmkiln.config.commands import ServeOptions
from lmkiln.config.limits import MAX_REQUEST_INPUTS
from lmkiln.config.loader import build
from lmkiln.config.values import Options
from lmkiln.serving.job_queue import Event, Job, JobQueue, QueueFull
from lmkiln.serving.model_runner import ModelRunner
from lmkiln.util.errors import InputError

Body = TypeVar("Body", bound=BaseModel)
T = TypeVar("T", bound=Options)
_CLIENT_LEFT = 499  # Nobody receives it.


@dataclass(frozen=True)
class Service:
    name: str
    settings: ServeOptions
    runner: ModelRunner
    queue: JobQueue

    async def body(self, request: Request, kind: type[Body]) -> Body:
        """Reads a request's JSON. One that is too large is refused without reading the rest."""
        limit = self.settings.max_request
        too_large = HTTPException(413, f"The request is over the limit of {limit:,} bytes. See --max-request.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        content = bytearray()
        async for chunk in request.stream():
            content += chunk
            if len(content) > limit:
                raise too_large
        try:
            return kind.model_validate_json(content)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{next(iter(first['loc']), 'The request')}: {first['msg']}.") from None

    def options(self, kind: type[T], values: Mapping[str, Any]) -> T:
        return build(kind, values, {"device": self.settings.device})

    def check_tokens(self, count: int | None) -> None:
        limit = self.settings.max_new_tokens
        if count and count > limit:
            raise InputError(f"{count:,} tokens are over this server's limit of {limit:,}. See --max-new-tokens.")

    async def events(
        self, request: Request, run: Callable[..., None], options: Options, inputs: Sequence[Any]
    ) -> AsyncGenerator[Event, None]:
        """Yields the pieces and results of these inputs as they come. If the client leaves, the work stops."""
        if len(inputs) > MAX_REQUEST_INPUTS:
            raise HTTPException(413, f"A request may hold {MAX_REQUEST_INPUTS:,} inputs. Send them in parts.")
        if not inputs:
            return
        loop = asyncio.get_running_loop()
        arrived: asyncio.Queue[Event] = asyncio.Queue()

        def send(event: Event) -> None:
            with suppress(RuntimeError):  # The server has stopped.
                loop.call_soon_threadsafe(arrived.put_nowait, event)

        async def watch_client() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            self.queue.drop(job)
            arrived.put_nowait(Event("error", 0, HTTPException(_CLIENT_LEFT)))

        job = Job(run, options, inputs, send, runs_alone=getattr(options, "seed", None) is not None)
        try:
            self.queue.put(job)
        except QueueFull:
            raise HTTPException(429, "Too many requests are waiting. Try again soon.", {"Retry-After": "1"}) from None
        watcher = asyncio.create_task(watch_client())
        try:
            unfinished = len(inputs)
            while unfinished:
                event = await arrived.get()
                if event.kind == "error":
                    raise event.value
                unfinished -= event.kind == "result"
                yield event
        finally:
            watcher.cancel()
            self.queue.drop(job)

    async def results(
        self, request: Request, run: Callable[..., None], options: Options, inputs: Sequence[Any]
    ) -> list[Any]:
        """Returns the inputs' results, in order."""
        async with aclosing(self.events(request, run, options, inputs)) as events:
            found = {event.number: event.value async for event in events if event.kind == "result"}
        return [found[number] for number in range(len(inputs))]


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def error_body(status: int, message: str) -> dict[str, Any]:
    """Returns an error in OpenAI's layout, which its clients show."""
    return {"error": {"message": message, "type": "invalid_request_error" if status < 500 else "server_error"}}


def server_sent(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"
