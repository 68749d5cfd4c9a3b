"""Which model and settings gave an answer, and whether a run may add to answers that another run gave."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from onelook.batch.released import model_hash
from onelook.client import Client

if TYPE_CHECKING:
    from onelook.engine.engine import Engine


class ModelIdentity(BaseModel, frozen=True):
    """Stored with each answer, as `x_model`."""

    name: str
    fingerprint: str
    """Of all that decides an answer, apart from the request and `orders`."""
    model_fingerprint: str | None = None
    """Of the model alone, in any precision. A calibration names the model by it."""
    dtype: str | None = None
    orders: int = 1
    calibration: dict[str, Any] | None = None
    """The calibration that the probabilities have already been through."""


@dataclass(frozen=True)
class RunningModel:
    """The engine or server that is about to answer."""

    identity: ModelIdentity
    precisions: Mapping[str, str]
    """Each fingerprint that this model and its settings have in some precision or release, with that precision."""

    def difference(self, earlier: "ModelIdentity | str") -> str | None:
        """Why answers from `earlier` cannot be mixed with this model's, if so. Release 0.1.0 stored only a hash."""
        now = self.identity
        if isinstance(earlier, str):
            by_hash = {model_hash(fingerprint): fingerprint for fingerprint in self.precisions}
            earlier = ModelIdentity(name=now.name, fingerprint=by_hash.get(earlier, ""))
        if earlier.fingerprint not in self.precisions:
            if earlier.model_fingerprint is None:
                return "came from another model, recipe, calibration or --max-pixels"
            if earlier.model_fingerprint != now.model_fingerprint:
                return f"came from another model or recipe ({earlier.name}, {earlier.model_fingerprint})"
            if earlier.calibration != now.calibration:
                return "were given with another calibration"
            return "were given with another --max-pixels"
        if (dtype := self.precisions[earlier.fingerprint]) != self.precisions[now.fingerprint]:
            return f"were computed in {dtype}, not {now.dtype}: --dtype {dtype} resumes them"
        if earlier.orders != now.orders:
            return f"were given with other orders of the options: --orders {earlier.orders} resumes them"
        return None


def identify(decider: "Engine | Client", orders: int | None) -> RunningModel:
    if isinstance(decider, Client):
        health = decider.health()
        name = str(health.get("model"))
        fingerprint = str(health.get("x_fingerprint", name))
        known = health.get("x_known_fingerprints", {})
        model, calibration = health.get("x_model_fingerprint"), health.get("x_calibration")
    else:
        from onelook.engine.engine import missing_recipe

        info = decider.info
        if info.recipe is None:
            raise missing_recipe(info.model)
        name, fingerprint, known, model = info.model, info.fingerprint, info.known_fingerprints, info.model_fingerprint
        calibration = info.calibration and info.calibration.model_dump(mode="json", exclude_none=True)
    identity = ModelIdentity(
        name=name,
        fingerprint=fingerprint,
        model_fingerprint=model,
        dtype=known.get(fingerprint),
        orders=orders or 1,
        calibration=calibration,
    )
    return RunningModel(identity, {fingerprint: "", **known})
