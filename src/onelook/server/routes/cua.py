"""`POST /decide`: the requests of Cua's jev-use, as one choice about a text state."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field, model_validator
from starlette.requests import Request as HttpRequest

from onelook.protocol.answers import Response
from onelook.protocol.document import read_object
from onelook.protocol.errors import ModelError, RequestError
from onelook.protocol.request import Request, assemble
from onelook.protocol.schema import Schema
from onelook.server.plumbing.body import Body
from onelook.server.plumbing.errors import log_failure
from onelook.server.plumbing.openapi import documented
from onelook.server.plumbing.service import service_of

router = APIRouter(tags=["Decisions"])
_MOST_CANDIDATES = 26
"""Cua's own service gives each candidate a letter, and its client expects `option_limit` past Z."""
_Name = Annotated[str, Field(min_length=1, max_length=256)]
_Text = Annotated[str, Field(min_length=1, max_length=1000)]
_EXAMPLE = {
    "schema": "cua.jev_choice_request_v1",
    "goal": "Save the file",
    "capture_id": "capture-1",
    "regions": [],
    "history": [],
    "candidates": [{"id": "reobserve", "description": "Look again"}, {"id": "abstain", "description": "Stop"}],
}


class _Strict(Schema):
    model_config = ConfigDict(strict=True)


class JevBounds(_Strict):
    x: int = Field(ge=0)
    y: int = Field(ge=0)
    width: int = Field(ge=1)
    height: int = Field(ge=1)


class JevRegion(_Strict):
    id: _Name
    kind: Literal["text", "icon"]
    bounds: JevBounds
    text: _Text | None = None
    label: _Text | None = None
    confidence: float = Field(ge=0, le=1)
    interactive: bool

    @model_validator(mode="after")
    def _check_words(self) -> Self:
        if self.text is None and self.label is None:
            raise RequestError("a region needs a text or a label")
        return self

    def line(self) -> str:
        box = self.bounds
        return (
            f"{json.dumps(self.id)}: {self.kind} {self.text or self.label!r} at ({box.x},{box.y},{box.width},"
            f"{box.height}) confidence={json.dumps(float(self.confidence))} interactive={json.dumps(self.interactive)}"
        )


class PastDecision(_Strict):
    selected_id: _Name | None = None
    outcome: _Name | None = None


class JevCandidate(_Strict):
    id: _Name
    description: _Text
    source: _Name | None = None


class JevElement(_Strict):
    role_class: _Name
    label: _Text
    state: _Name


class JevProgress(_Strict):
    step: _Text
    done: int = Field(ge=0)
    required: int = Field(ge=1)

    def line(self) -> str:
        left = f"{self.required - self.done} remaining" if self.done < self.required else "complete"
        return f"- {self.step}: done {self.done} of {self.required} times; {left}"


class JevChoiceRequest(_Strict, json_schema_extra={"examples": [_EXAMPLE]}):
    """`snapshot_id`, `elements`, `progress` and a candidate's `source` belong to the second version."""

    version: Literal["cua.jev_choice_request_v1", "cua.jev_choice_request_v2"] = Field(alias="schema")
    goal: str = Field(min_length=1, max_length=4000)
    capture_id: _Name
    regions: list[JevRegion] = Field(max_length=100)
    history: list[PastDecision] = Field(max_length=16)
    candidates: list[JevCandidate] = Field(min_length=2, max_length=32)
    snapshot_id: _Name | None = None
    elements: list[JevElement] = Field(default_factory=list, max_length=64)
    progress: list[JevProgress] = Field(default_factory=list, max_length=16)

    @model_validator(mode="after")
    def _check(self) -> Self:
        ids = {candidate.id for candidate in self.candidates}
        if len(ids) < len(self.candidates) or not ids >= {"reobserve", "abstain"}:
            raise RequestError("ids must be unique, and include 'reobserve' and 'abstain'", ("candidates",))
        newer = self.model_fields_set & {"snapshot_id", "elements", "progress"}
        if self.version.endswith("v1") and (newer or any(candidate.source for candidate in self.candidates)):
            raise RequestError("snapshot_id, elements, progress and source need cua.jev_choice_request_v2", ("schema",))
        return self

    def to_request(self) -> Request:
        criteria = {candidate.id: candidate.description for candidate in self.candidates}
        question = {"type": "choice", "instructions": self.goal, "criteria": criteria}
        return assemble("\n".join(self._observation()), {"pick": question})

    def _observation(self) -> Iterator[str]:
        """The lines that Cua's own service shows the model, to the character."""
        capture = json.dumps(self.capture_id)
        if self.elements:
            yield f"Accessibility tree for snapshot {json.dumps(self.snapshot_id)} (capture {capture}):"
            for element in self.elements:
                yield f"- {element.role_class} {json.dumps(element.label, ensure_ascii=False)} ({element.state})"
        if self.regions or not self.elements:
            yield f"Visual-region-derived observation for capture {capture}:"
            yield from (region.line() for region in self.regions)
        if self.history:
            yield "Prior bounded decisions:"
            yield from (json.dumps(past.model_dump(exclude_none=True), ensure_ascii=False) for past in self.history)
        if self.elements and self.progress:
            yield "Task progress (counted from this run's own completed actions, not read from the app):"
            yield from (step.line() for step in self.progress)


class JevDecision(BaseModel):
    """`confidence` is the probability of the winner."""

    version: Literal["cua.decision_choice_v1"] = Field(default="cua.decision_choice_v1", serialization_alias="schema")
    kind: Literal["selected", "reobserve", "abstain", "error"] = "error"
    capture_id: str
    selected_id: str | None = None
    model: str
    confidence: float | None = None
    probabilities: dict[str, float] = {}
    reason: Literal["option_limit", "model_error"] | None = None


@router.post("/decide", summary="Choose a candidate for Cua's jev-use", **documented(JevChoiceRequest))
async def decide(http: HttpRequest) -> JevDecision:
    """A valid request that cannot be decided gets status 200 and `kind: "error"`, the only failure its client reads."""
    service = service_of(http)

    def parse(body: Body) -> tuple[str, Request | None]:
        asked = JevChoiceRequest.parse(read_object(body.document))
        return asked.capture_id, asked.to_request() if len(asked.candidates) <= _MOST_CANDIDATES else None

    capture_id, request = await service.read(http, parse)
    model = service.engine.info.model
    if request is None:
        return JevDecision(capture_id=capture_id, model=model, reason="option_limit")
    try:
        return _decision(capture_id, await service.decide(http, request))
    except ModelError as error:
        log_failure(error)
        return JevDecision(capture_id=capture_id, model=model, reason="model_error")


def _decision(capture_id: str, response: Response) -> JevDecision:
    answer = response.choices["pick"]
    best, second = sorted(answer.probabilities.values(), reverse=True)[:2]
    if best == second:
        return JevDecision(capture_id=capture_id, model=response.model, reason="model_error")
    return JevDecision(
        kind="reobserve" if answer.choice == "reobserve" else "abstain" if answer.choice == "abstain" else "selected",
        capture_id=capture_id,
        selected_id=answer.choice,
        model=response.model,
        confidence=best,
        probabilities=answer.probabilities,
    )
