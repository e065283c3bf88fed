"""OpenAI's routes for chat, completions and embeddings."""

import base64
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from lmkiln.config.commands import EmbedOptions, GenerateOptions
from lmkiln.serving.job_queue import Event
from lmkiln.serving.model_runner import Prompt
from lmkiln.serving.openai_requests import ChatRequest, CompletionRequest, EmbeddingRequest, WritingRequest
from lmkiln.serving.service import error_body, server_sent, service_of
from lmkiln.tasks.completions import Completion
from lmkiln.util.errors import InputError, LmkilnError

router = APIRouter(prefix="/v1")


@router.get("/models")
async def models(request: Request) -> Response:
    model = {"id": service_of(request).name, "object": "model", "created": 0, "owned_by": "lmkiln"}
    return JSONResponse({"object": "list", "data": [model]})


@router.post("/embeddings")
async def embeddings(request: Request) -> Response:
    service = service_of(request)
    body = await service.body(request, EmbeddingRequest)
    body.refuse_unsupported()
    if service.runner.about.use != "vectors":
        raise InputError("This is not an embedding model. Serve one that `lmkiln train embed` made.")
    options = service.options(EmbedOptions, {"prompt_name": body.prompt_name})
    results = await service.results(request, service.runner.vectors, options, body.input)
    data = []
    for number, (vector, _) in enumerate(results):
        is_packed = body.encoding_format == "base64"
        shown = base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_packed else vector.tolist()
        data.append({"object": "embedding", "index": number, "embedding": shown})
    tokens = sum(count for _, count in results)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return JSONResponse({"object": "list", "model": service.name, "data": data, "usage": usage})


@router.post("/chat/completions")
async def chat_completions(request: Request) -> Response:
    body = await service_of(request).body(request, ChatRequest)
    return await _write(request, body, [body.messages], is_chat=True)


@router.post("/completions")
async def completions(request: Request) -> Response:
    body = await service_of(request).body(request, CompletionRequest)
    return await _write(request, body, body.prompt, is_chat=False)


async def _write(request: Request, body: WritingRequest, contents: list[Any], is_chat: bool) -> Response:
    service = service_of(request)
    body.refuse_unsupported()
    if service.runner.about.use in ("predict", "vectors"):
        raise InputError("This model writes no text. Use /predict, or for an embedding model /v1/embeddings.")
    max_tokens = body.max_completion_tokens or body.max_tokens
    service.check_tokens(max_tokens)
    prompts = [Prompt(content, max_tokens, body.stop or ()) for content in contents for _ in range(body.n or 1)]
    options = service.options(GenerateOptions, body.options()).model_copy(update={"chat": is_chat})
    layout = _Layout(service.name, is_chat, bool(body.stream))
    if not (body.stream and prompts):
        results = await service.results(request, service.runner.completions, options, prompts)
        choices = [layout.choice(number, each.text, each) for number, each in enumerate(results)]
        return JSONResponse(layout.head | {"choices": choices, "usage": _usage(results)})
    events = service.events(request, service.runner.completions, options, prompts)
    first = await anext(events)  # Until then, an error can still have its own status.
    with_usage = bool(body.stream_options and body.stream_options.include_usage)
    return StreamingResponse(_chunks(first, events, layout, with_usage), media_type="text/event-stream")


class _Layout:
    """Lays out one answer, whose fields differ a little between the routes."""

    def __init__(self, model: str, is_chat: bool, is_streamed: bool) -> None:
        self._is_chat = is_chat
        self._is_streamed = is_streamed
        self._begun: set[int] = set()
        kind = "text_completion"
        if is_chat:
            kind = "chat.completion.chunk" if is_streamed else "chat.completion"
        self.head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}

    def choice(self, number: int, text: str, ended: Completion | None) -> dict[str, Any]:
        reason = ended and ("length" if ended.is_cut else "stop")
        choice = {"index": number, "finish_reason": reason, "logprobs": None}
        if not self._is_chat:
            return choice | {"text": text}
        role = {} if number in self._begun else {"role": "assistant"}
        self._begun.add(number)
        return choice | {"delta" if self._is_streamed else "message": role | {"content": text}}


async def _chunks(
    first: Event, events: AsyncGenerator[Event, None], layout: _Layout, with_usage: bool
) -> AsyncIterator[str]:
    ended = []
    event: Event | None = first
    async with aclosing(events):
        while event:
            if event.kind == "piece":
                choice = layout.choice(event.number, event.value, None)
            else:
                choice = layout.choice(event.number, "", event.value)
                ended.append(event.value)
            yield server_sent(layout.head | {"choices": [choice]})
            try:
                event = await anext(events, None)
            except (LmkilnError, HTTPException) as error:
                yield server_sent(error_body(500, str(error)))
                return
    if with_usage:
        yield server_sent(layout.head | {"choices": [], "usage": _usage(ended)})
    yield "data: [DONE]\n\n"


def _usage(ended: Iterable[Completion]) -> dict[str, int]:
    read = sum(each.prompt_tokens for each in ended)
    written = sum(each.tokens for each in ended)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
