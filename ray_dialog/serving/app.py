"""The server's routes, and the conversion of errors to OpenAI's format."""

import json
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ray_dialog.serving.access import check_access
from ray_dialog.serving.agent import Agent
from ray_dialog.serving.chat_endpoint import ChatEndpoint
from ray_dialog.serving.limits import ServerLimits
from ray_dialog.serving.protocol import ApiError


def create_app(agent: Agent, model_name: str, limits: ServerLimits, api_key: str | None) -> FastAPI:
    """Return the ASGI application that serves `agent`."""
    endpoint = ChatEndpoint(agent, model_name, limits)
    model = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "user"}

    async def authorize_request(request: Request) -> None:
        check_access(request, api_key)

    app = FastAPI(
        openapi_url=None,
        lifespan=lambda _: endpoint.batcher.run_in_background(),
        exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _send_error),
    )
    api = APIRouter(prefix="/v1", dependencies=[Depends(authorize_request)])

    @app.get("/health")
    async def get_health() -> dict[str, Any]:
        return {"status": "ok", "requests": endpoint.request_count}

    @api.get("/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @api.post("/chat/completions")
    async def create_chat_completion(
        request: Request, cleanup: Annotated[ExitStack, Depends(_open_exit_stack)]
    ) -> Response:
        return await endpoint.create_response(request, cleanup)

    app.include_router(api)
    return app


async def _open_exit_stack() -> AsyncIterator[ExitStack]:
    """FastAPI resumes a dependency after the whole response, also a streamed or aborted one."""
    with ExitStack() as stack:
        yield stack


async def _send_error(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        headers = error.headers
        error = ApiError(error.status_code, "unknown_route", message)
    if not isinstance(error, ApiError):
        error = ApiError(500, "internal_error", "The request failed. See the server's log.")
    # Unlike JSONResponse, this can encode an unpaired surrogate that a message quotes.
    return Response(json.dumps(error.body), error.status, headers, "application/json")
