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
from onelook.server.pages import add_pages
from onelook.server.plumbing.budget import BodyBudget
from onelook.server.plumbing.errors import error_response
from onelook.server.plumbing.guard import Guard
from onelook.server.plumbing.metrics import Metrics
from onelook.server.plumbing.openapi import complete_description
from onelook.server.plumbing.service import Service
from onelook.server.plumbing.tracing import Tracing, route_path
from onelook.server.routes import chat, cua, decisions, status, systemone
from onelook.server.settings import ServerSettings

if TYPE_CHECKING:
    from onelook.engine.engine import Engine

ROUTERS = (systemone.router, cua.router, decisions.router, chat.router, status.router)


def create_app(engine: Engine | None, settings: ServerSettings | None = None) -> FastAPI:
    """Without an engine, the app serves its pages and answers 503 until `attach_engine`. It never closes the engine."""
    settings = settings or ServerSettings()
    app = FastAPI(
        title="onelook",
        summary=onelook.__doc__,
        version=onelook.__version__,
        docs_url=None,
        redoc_url=None,
        lifespan=_lifespan,
        exception_handlers={HTTPException: _refuse},
    )
    app.state.service = Service(settings)
    app.state.metrics = Metrics()
    app.state.started = datetime.now(UTC)
    for router in ROUTERS:
        app.include_router(router)
    add_pages(app)
    complete_description(app, needs_key=bool(settings.api_keys))
    app.add_middleware(BodyBudget, max_body_bytes=settings.max_body_bytes)
    app.add_middleware(Guard, settings=settings)
    app.add_middleware(Tracing, metrics=app.state.metrics)  # the last middleware added runs first
    if engine is not None:
        attach_engine(app, engine)
    return app


def attach_engine(app: FastAPI, engine: Engine) -> None:
    """End the loading state. It may be called from any thread, while the app is serving."""
    app.state.metrics.watch(engine)
    app.state.service.attach(engine)


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    yield
    app.state.service.close()


async def _refuse(http: Request, error: Exception) -> Response:
    return error_response(error, route_path(http.scope))
