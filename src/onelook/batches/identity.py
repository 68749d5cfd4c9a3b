"""Which model and settings gave an answer, and whether a run may add to answers that another run gave."""

from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from onelook.batches.format_1 import model_hash
from onelook.client import Client
from onelook.protocol.errors import RequestError, SetupError
from onelook.protocol.request import Request

if TYPE_CHECKING:
    from onelook.engine.engine import Engine
    from onelook.engine.info import Info

_SHORTEST_RESTART = 1
"""No server restarts in fewer seconds than this, so its identity is checked no more often."""


class ModelIdentity(BaseModel, frozen=True):
    """Stored with each answer, as `x_model`."""

    name: str
    fingerprint: str
    """A hash of all that decides an answer, apart from the request and `orders`."""
    model_fingerprint: str | None = None
    """A hash of the model alone, in any precision. A calibration names the model by it."""
    dtype: str | None = None
    orders: int = 1
    calibration: dict[str, Any] | None = None
    """The calibration that the probabilities have already been through."""


class RunningModel:
    """The engine or server that is about to answer."""

    def __init__(self, engine: Engine | Client, orders: int | None) -> None:
        self._client, self._checked = engine if isinstance(engine, Client) else None, monotonic()
        about = engine.health() if isinstance(engine, Client) else _as_health(engine.info)
        fingerprint, known = _fingerprint(about), about.get("x_known_fingerprints", {})
        self._precisions: dict[str, str] = {fingerprint: "", **known}
        """Each fingerprint that this model and its settings have in some precision or release, with that precision."""
        self.identity = ModelIdentity(
            name=str(about.get("model")),
            fingerprint=fingerprint,
            model_fingerprint=about.get("x_model_fingerprint"),
            dtype=known.get(fingerprint),
            orders=orders or 1,
            calibration=about.get("x_calibration"),
        )

    def with_orders(self, request: Request | RequestError) -> Request | RequestError:
        """A line that asks for several orders itself keeps its number. Any other gets the run's."""
        if isinstance(request, RequestError) or request.orders > 1:
            return request
        return request.with_settings(orders=self.identity.orders)

    def check_unchanged(self) -> None:
        """Call it before accepting an answer. A server can be restarted with another model while a run waits for it."""
        if self._client is None or monotonic() - self._checked < _SHORTEST_RESTART:
            return
        try:
            fingerprint = _fingerprint(self._client.health())
        except SetupError:  # a server that is gone has not been replaced, and its finished answers are worth keeping
            fingerprint = self.identity.fingerprint
        if fingerprint != self.identity.fingerprint:
            raise SetupError(f"the model at {self._client.url} or its settings changed during the run")
        self._checked = monotonic()

    def difference(self, earlier: ModelIdentity | str) -> str | None:
        """Why answers from `earlier` cannot be mixed with this model's, if so. Release 0.1.0 stored only a hash."""
        now = self.identity
        if isinstance(earlier, str):
            by_hash = {model_hash(fingerprint): fingerprint for fingerprint in self._precisions}
            earlier = ModelIdentity(name=now.name, fingerprint=by_hash.get(earlier, ""))
        if earlier.fingerprint not in self._precisions:
            if earlier.model_fingerprint is None:
                return "came from another model, recipe, calibration or --max-pixels"
            if earlier.model_fingerprint != now.model_fingerprint:
                return f"came from another model or recipe ({earlier.name}, {earlier.model_fingerprint})"
            if earlier.calibration != now.calibration:
                return "were given with another calibration"
            return "were given with another --max-pixels"
        if (dtype := self._precisions[earlier.fingerprint]) != self._precisions[now.fingerprint]:
            return f"were computed in {dtype}, not {now.dtype}: --dtype {dtype} resumes them"
        if earlier.calibration and not now.calibration:
            # The fingerprint shows that the calibration is in force. A run would rewrite the answers without it.
            return "have a calibration that the server shows only with its key: the right --api-key resumes them"
        if earlier.orders != now.orders:
            return f"were given with other orders of the options: --orders {earlier.orders} resumes them"
        return None


def _fingerprint(health: Mapping[str, Any]) -> str:
    """Other System One servers have only a model's name."""
    return str(health.get("x_fingerprint", health.get("model")))


def _as_health(info: Info) -> dict[str, Any]:
    """What a server would say about this engine."""
    if info.recipe is None:
        from onelook.engine.engine import missing_recipe

        raise missing_recipe(info.model)
    return {
        "model": info.model,
        "x_fingerprint": info.fingerprint,
        "x_known_fingerprints": info.known_fingerprints,
        "x_model_fingerprint": info.model_fingerprint,
        "x_calibration": info.calibration and info.calibration.model_dump(mode="json", exclude_none=True),
    }
