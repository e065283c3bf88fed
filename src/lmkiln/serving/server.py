"""Listens, decides who may ask, and runs the model until it is interrupted."""

import hmac
import ipaddress
import os
import socket
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from lmkiln.config.commands import ServeOptions
from lmkiln.inference.held_model import HeldModel
from lmkiln.serving import openai_routes, plain_routes
from lmkiln.serving.job_queue import JobQueue
from lmkiln.serving.model_runner import ModelRunner
from lmkiln.serving.service import Service, error_body
from lmkiln.util.errors import InputError, LmkilnError
from lmkiln.util.events import Reporter

_SECONDS_BETWEEN_LOOKS = 0.5  # On Windows, Ctrl-C can't end a wait.
_SECONDS_TO_STOP = 1


def name_of(model: str | os.PathLike[str]) -> str:
    """Returns the last part of a model's path or Hub name, so that replies show no folder of this machine."""
    return Path(model).resolve().name.encode(errors="replace").decode()


def serve(model: HeldModel, name: str, settings: ServeOptions, reporter: Reporter) -> None:
    key = settings.api_key or os.environ.get("LMKILN_API_KEY")
    with _listening(settings.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        is_local = _is_loopback(host)
        if not (is_local or key):
            reporter.notice("Anyone who can reach this machine can use the model. Give an --api-key.")
        service = Service(name, settings, ModelRunner(model, settings.device, reporter), JobQueue(settings.max_queue))
        app = _app(service, _gate(key, is_local))
        config = uvicorn.Config(app, log_level="error", lifespan="off", timeout_graceful_shutdown=_SECONDS_TO_STOP)
        server = uvicorn.Server(config)
        # The model keeps the main thread, where a signal stops it at once. A notebook's own event loop is there too.
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        reporter.say(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/. Ctrl-C stops it.")
        try:
            while thread.is_alive():
                if batch := service.queue.take(settings.batch_size, _SECONDS_BETWEEN_LOOKS):
                    service.runner.run(batch)
            raise LmkilnError("The HTTP server has stopped. The lines above give the cause.")
        finally:
            server.should_exit = True
            thread.join(3 * _SECONDS_TO_STOP)


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Can't listen on {host}, port {port}: {error}. Give another --host or --port.") from None
    # Connections inherit this. Without it, a short reply can wait 40 ms for the client's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _gate(key: str | None, is_local: bool) -> Callable[[Request], Awaitable[None]]:
    """Returns the check that comes before any route which uses the model."""

    async def check(request: Request) -> None:
        if key:
            given = request.headers.get("authorization", "").partition(" ")[2]
            if not hmac.compare_digest(given.encode("latin-1"), os.fsencode(key)):
                raise HTTPException(401, "This server needs its API key, as in the header Authorization: Bearer KEY.")
            return
        # With no key, any site that is open in the user's browser could send requests, even under a name of its own.
        host = request.headers.get("host", "")
        is_from_elsewhere = request.headers.get("origin", f"//{host}").partition("//")[2] != host
        if is_from_elsewhere or (is_local and not _is_loopback(_host_name(host))):
            raise HTTPException(403, "Requests from another site, or through a proxy, need a server with an --api-key.")

    return check


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _app(service: Service, gate: Callable[[Request], Awaitable[None]]) -> FastAPI:
    app = FastAPI(openapi_url=None)  # Its pages of documentation load scripts from other sites.
    app.state.service = service
    app.include_router(plain_routes.open_router)
    for router in (plain_routes.router, openai_routes.router):
        app.include_router(router, dependencies=[Depends(gate)])
    for kind in (HTTPException, LmkilnError, ClientDisconnect):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse(error_body(error.status_code, error.detail), error.status_code, error.headers)
    status = 400 if isinstance(error, InputError | ClientDisconnect) else 500
    return JSONResponse(error_body(status, str(error)), status)
