"""What the server says about itself: health, models and metrics."""

from datetime import datetime
from typing import Literal

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import PlainTextResponse

from onelook.protocol.calibration import Calibration
from onelook.server.plumbing.guard import has_key
from onelook.server.plumbing.service import service_of

router = APIRouter(tags=["Status"])


class Health(BaseModel):
    status: Literal["ready"]
    model: str
    x_device: str
    x_dtype: str
    x_kernels: str = Field(description="Which implementation of the model's operations runs.")
    x_graphs: list[str] = Field(description="The parts of the model that run as CUDA graphs.")
    x_fallbacks: list[str] = Field(description="What runs on a slower path than this device should allow, and why.")
    x_fingerprint: str = Field(description="Differs with the weights, and with settings that change their answers.")
    x_known_fingerprints: dict[str, str] = Field(
        description="Each fingerprint under which this model may have stored answers, with its precision."
    )
    x_model_fingerprint: str = Field(description="A hash of the model and its recipe, which a calibration names.")
    x_calibration: Calibration | None = Field(None, description="The calibration in force. Needs a key if any is set.")
    x_notice: str | None = Field(None, description="What to know before trusting this model's answers.")


class ModelEntry(BaseModel):
    name: str
    description: str
    release_date: str = Field(description="The day the server started: a checkpoint carries no date.")


class OpenAIModelEntry(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "onelook"


class Models(BaseModel):
    """The same models twice: `models` for System One's clients, `data` for OpenAI's."""

    models: list[ModelEntry]
    object: Literal["list"] = "list"
    data: list[OpenAIModelEntry]


@router.get("/health", summary="Whether the model is ready", response_model_exclude_none=True)
async def health(http: Request) -> Health:
    """Needs no key. While `onelook serve` loads and warms up the model, the status is 503."""
    info, keys = service_of(http).engine.info, service_of(http).settings.api_keys
    return Health(
        status="ready",
        model=info.model,
        x_device=info.device,
        x_dtype=info.dtype,
        x_kernels=info.kernels,
        x_graphs=list(info.graphs),
        x_fallbacks=list(info.fallbacks),
        x_fingerprint=info.fingerprint,
        x_known_fingerprints=dict(info.known_fingerprints),
        x_model_fingerprint=info.model_fingerprint,
        # A calibration quotes its owner's questions, so a server with keys shows it only to those who hold one.
        x_calibration=info.calibration if not keys or has_key(http.headers, keys) else None,
        x_notice=info.notice,
    )


@router.get("/v1/models", summary="The names that responses can carry")
async def models(http: Request) -> Models:
    info = service_of(http).engine.info
    started: datetime = http.app.state.started
    description = f"Served by onelook on {info.device} in {info.dtype}. {info.notice or ''}".strip()
    return Models(
        models=[
            ModelEntry(name=name, description=description, release_date=str(started.date())) for name in info.names
        ],
        data=[OpenAIModelEntry(id=name, created=int(started.timestamp())) for name in info.names],
    )


@router.get("/metrics", summary="Prometheus metrics", response_class=PlainTextResponse)
async def metrics(http: Request) -> PlainTextResponse:
    return PlainTextResponse(http.app.state.metrics.render(), media_type=CONTENT_TYPE_LATEST)
