"""The route that gives any model's results as the Python functions do, and the page to try it on."""

import base64
import hashlib
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from lmkiln.config.commands import EmbedOptions, GenerateOptions, PredictOptions
from lmkiln.config.limits import MAX_REQUEST_BEAMS
from lmkiln.config.values import as_list
from lmkiln.serving.model_runner import Prompt
from lmkiln.serving.service import Service, service_of
from lmkiln.util.errors import InputError

router = APIRouter()
open_router = APIRouter()  # Its routes need no key, and tell nothing of the model.

_SAMPLING = (
    "max_new_tokens",
    "greedy",
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "no_repeat_ngram",
    "repetition_penalty",
)
# What a request may set, for each use of a model. No option that names a file is among them.
_OPTIONS = {
    "predict": ("probabilities",),
    "vectors": ("prompt_name",),
    "rewrite": (*_SAMPLING, "beams", "length_penalty", "source_language", "target_language", "prefix", "control"),
    "complete": _SAMPLING,
    "converse": (*_SAMPLING, "system"),
}


class PlainRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    inputs: Annotated[list[str | list[str] | dict[str, Any]], BeforeValidator(as_list)]
    beams: Annotated[int, Field(le=MAX_REQUEST_BEAMS)] | None = None


@router.post("/predict")
async def predict(request: Request) -> Response:
    service = service_of(request)
    body = await service.body(request, PlainRequest)
    values = body.model_dump(exclude={"inputs"}, exclude_none=True)
    allowed = _OPTIONS[service.runner.about.use]
    if unknown := values.keys() - set(allowed):
        raise InputError(f"This model takes no option {min(unknown)[:60]}. It takes: {', '.join(allowed)}.")
    return JSONResponse({"outputs": await _outputs(request, service, body.inputs, values)})


async def _outputs(request: Request, service: Service, inputs: list[Any], values: dict[str, Any]) -> list[Any]:
    runner = service.runner
    if runner.about.use == "predict":
        if not runner.about.takes_records and any(isinstance(each, dict) for each in inputs):
            raise InputError("Each input must be a text, or for a pair a list of two.")
        return await service.results(request, runner.predictions, service.options(PredictOptions, values), inputs)
    if not all(isinstance(each, str) for each in inputs):
        raise InputError("Each input must be a text.")
    if runner.about.use == "vectors":
        results = await service.results(request, runner.vectors, service.options(EmbedOptions, values), inputs)
        return [vector.tolist() for vector, _ in results]
    options = service.options(GenerateOptions, values)
    service.check_tokens(options.max_new_tokens)
    if runner.about.use == "rewrite":
        return await service.results(request, runner.outputs, options, inputs)
    prompts = [Prompt(text, options.max_new_tokens, ()) for text in inputs]
    return [each.text for each in await service.results(request, runner.completions, options, prompts)]


@router.get("/about")
async def about(request: Request) -> Response:
    service = service_of(request)
    return JSONResponse({"name": service.name, **asdict(service.runner.about)})


@open_router.get("/health")
async def health(request: Request) -> Response:
    queue = service_of(request).queue
    return JSONResponse({"waiting": len(queue), "running": queue.running, "batches": queue.batches})


@open_router.get("/")
async def page() -> Response:
    html, policy = _page()
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


@cache
def _page() -> tuple[str, str]:
    """Returns the page, and a policy under which it runs its own script alone, and reaches only this server."""
    script = Path(__file__).with_name("page.js").read_text(encoding="utf-8")
    html = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; connect-src 'self'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return html.replace("<script></script>", f"<script>{script}</script>"), f"{policy}; frame-ancestors 'none'"
