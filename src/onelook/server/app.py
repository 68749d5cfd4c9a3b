"""The ASGI app around an engine, for uvicorn or Ray Serve to run."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

import onelook
from onelook.server import chat, cua, decisions, status, systemone
from onelook.server.errors import error_response
from onelook.server.guard import Guard
from onelook.server.metrics import Metrics
from onelook.server.openapi import complete_description
from onelook.server.pages import add_pages
from onelook.server.service import Service
from onelook.server.settings import Settings
from onelook.server.tracing import Tracing, route_path

if TYPE_CHECKING:
    from onelook.engine.engine import Engine

ROUTERS = (systemone.router, cua.router, decisions.router, chat.router, status.router)


def create_app(engine: "Engine", settings: Settings | None = None) -> FastAPI:
    """The engine stays the caller's to close. Routes reach it through `service_of(request)`."""
    settings = settings or Settings()
    app = FastAPI(
        title="onelook",
        summary=onelook.__doc__,
        version=onelook.__version__,
        docs_url=None,
        redoc_url=None,
        lifespan=_lifespan,
        exception_handlers={HTTPException: _refuse},
    )
    app.state.service = Service(engine, settings)
    app.state.metrics = Metrics(engine)
    app.state.started = datetime.now(UTC)
    for router in ROUTERS:
        app.include_router(router)
    add_pages(app)
    complete_description(app, needs_key=settings.api_key is not None)
    app.add_middleware(Guard, settings=settings)
    app.add_middleware(Tracing, metrics=app.state.metrics)  # the last added is the outermost
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    yield
    app.state.service.close()


async def _refuse(http: Request, error: Exception) -> Response:
    return error_response(error, route_path(http.scope))
