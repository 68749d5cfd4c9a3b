"""`Look` and `AsyncLook`: the same three calls for Playwright's two APIs."""

import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

from playwright import async_api, sync_api

from onelook.browser.elements import PageElement, find_elements, result_of
from onelook.protocol.answers import Response
from onelook.protocol.decider import Decider
from onelook.protocol.errors import OnelookError, RequestError, SetupError
from onelook.protocol.image import Image
from onelook.protocol.limits import MAX_OPTIONS
from onelook.protocol.questions import Choice, CuaForm, CuaOption, Noul

_POLL_SECONDS = 0.2
# A "show password" button turns the field into plain text, which the screenshot would then carry.
_REVEALED_PASSWORDS = "input[autocomplete*=password]:not([type=password])"


@dataclass(frozen=True)
class Step[LocatorT: (sync_api.Locator, async_api.Locator)]:
    """What the model chose. Nothing has been done to the page."""

    label: str
    role: str | None
    """`Button`, `Edit`, `CheckBox` and so on. It is None for one of the caller's `others`, as `action` is."""
    action: str | None
    """`click`, `fill`, `check` or `select`."""
    probability: float
    confidence: float
    probabilities: dict[str, float]
    """The probability of every option, by its label."""
    _locator: LocatorT | None = field(repr=False)

    @property
    def locator(self) -> LocatorT:
        """The very element that was chosen. If the page replaces it, the locator finds nothing."""
        if self._locator is None:
            raise OnelookError(f"the model chose {self.label!r}, which is one of `others` and not an element")
        return self._locator


class Look:
    """Asks an engine, or a client from `onelook.connect`, about a page of Playwright's sync API.

    With `roles=False`, options are shown to the model as bare labels, which is the only form the demo model knows.
    """

    def __init__(self, engine: Decider, page: sync_api.Page, *, roles: bool = True) -> None:
        if isinstance(page, async_api.Page):
            raise SetupError("this page is from Playwright's async API: use onelook.browser.AsyncLook")
        self._page = _Page(engine.decide, page, roles)

    def ask(self, question: str, *, timeout: float | None = None, max_pixels: int | None = None) -> float:
        """The probability that the answer is yes."""
        return _finish(self._page.ask(question, timeout, max_pixels))

    def wait_until(
        self, condition: str, *, timeout: float = 60, threshold: float = 0.8, max_pixels: int | None = None
    ) -> float:
        """Return the condition's probability once it reaches `threshold`, or raise `TimeoutError` after `timeout` s."""
        return _finish(self._page.wait_until(condition, timeout, threshold, max_pixels))

    def choose(
        self,
        goal: str,
        *,
        others: Sequence[str] = (),
        within: sync_api.Locator | None = None,
        timeout: float | None = None,
        max_pixels: int | None = None,
    ) -> Step[sync_api.Locator]:
        """The best next step among the page's controls, or those `within` a part, and `others` such as "Wait"."""
        return _finish(self._page.choose(goal, others, within, timeout, max_pixels))


class AsyncLook:
    """As `Look`, for a page of Playwright's async API. Cancelling a call stops the model's work."""

    def __init__(self, engine: Decider, page: async_api.Page, *, roles: bool = True) -> None:
        if isinstance(page, sync_api.Page):
            raise SetupError("this page is from Playwright's sync API: use onelook.browser.Look")
        self._page = _Page(engine.decide_async, page, roles)

    async def ask(self, question: str, *, timeout: float | None = None, max_pixels: int | None = None) -> float:
        return await self._page.ask(question, timeout, max_pixels)

    async def wait_until(
        self, condition: str, *, timeout: float = 60, threshold: float = 0.8, max_pixels: int | None = None
    ) -> float:
        return await self._page.wait_until(condition, timeout, threshold, max_pixels)

    async def choose(
        self,
        goal: str,
        *,
        others: Sequence[str] = (),
        within: async_api.Locator | None = None,
        timeout: float | None = None,
        max_pixels: int | None = None,
    ) -> Step[async_api.Locator]:
        return await self._page.choose(goal, others, within, timeout, max_pixels)


def _finish[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """With a sync page and a blocking `decide` nothing is ever awaited, so the coroutine ends in its first step."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise AssertionError("a sync page's call had to wait")


@dataclass(frozen=True)
class _Page:
    """The logic of both classes. `decide` and `page` are either both sync or both async."""

    decide: Callable[..., Any]
    page: Any
    roles: bool

    async def ask(self, question: str, timeout: float | None, max_pixels: int | None) -> float:
        return await self._probability(await self._screenshot(), question, timeout, max_pixels)

    async def wait_until(self, condition: str, timeout: float, threshold: float, max_pixels: int | None) -> float:
        if not 0 < threshold <= 1:
            raise RequestError(f"must be a probability above 0, not {threshold!r}", ("threshold",))
        deadline, judged, probability = time.monotonic() + timeout, None, None
        while time.monotonic() < deadline:
            frame = await self._screenshot()
            if frame != judged:
                try:
                    left = max(0, deadline - time.monotonic())
                    judged, probability = frame, await self._probability(frame, condition, left, max_pixels)
                except TimeoutError:
                    break
                if probability >= threshold:
                    return probability
            # Unlike time.sleep, this lets a sync page's event handlers run.
            await result_of(self.page.wait_for_timeout(1000 * _POLL_SECONDS))
        seen = "the model had not yet answered" if probability is None else f"its probability was {probability:.2f}"
        raise TimeoutError(f"{condition!r} did not reach {threshold:g} within {timeout:g} s: {seen}")

    async def choose(
        self, goal: str, others: Sequence[str], within: Any, timeout: float | None, max_pixels: int | None
    ) -> Step[Any]:
        if isinstance(others, str):
            raise RequestError("must be a list of options, not one string", ("others",))
        found = await find_elements(self.page, within or self.page.locator(":root"), others)
        if not found and not others:
            raise RequestError("no enabled control is visible on the page, so there is nothing to choose")
        if (count := len(found) + len(others)) > MAX_OPTIONS:
            raise RequestError(f"{count} options are over the limit of {MAX_OPTIONS}: name a part with `within=`")
        elements = {element.label: element for element in found}
        question, form = self._question(goal, found, others)
        response: Response = await result_of(
            self.decide(
                Image(await self._screenshot()), {"next": question}, cua=form, timeout=timeout, max_pixels=max_pixels
            )
        )
        answer = response.choices["next"]
        element = elements.get(answer.choice)
        return Step(
            label=answer.choice,
            role=element.role if element else None,
            action=element.action if element else None,
            probability=answer.probabilities[answer.choice],
            confidence=answer.confidence,
            probabilities=answer.probabilities,
            _locator=self.page.locator(element.selector) if element else None,
        )

    def _question(self, goal: str, elements: list[PageElement], others: Sequence[str]) -> tuple[Choice, CuaForm]:
        """Cua's prompt reads an element from the form. Other prompts have no such form, and read its description."""
        criteria: dict[str, str | None] = dict.fromkeys([*(element.label for element in elements), *others])
        options = {}
        for each in elements if self.roles else []:
            criteria[each.label] = f'{each.role} "{each.label}" -> {each.action}'
            options[each.label] = CuaOption(role=each.role, label=each.label, action=each.action)
        return Choice(instructions=goal, criteria=criteria), CuaForm(options={"next": options})

    async def _probability(self, frame: bytes, question: str, timeout: float | None, max_pixels: int | None) -> float:
        questions = {"q": Noul(instructions=question)}
        response: Response = await result_of(
            self.decide(Image(frame), questions, timeout=timeout, max_pixels=max_pixels)
        )
        return response.nouls["q"].noul

    async def _screenshot(self) -> bytes:
        """In CSS pixels, since a high-density screen would cost four times the tokens for the same page."""
        mask = [frame.locator(_REVEALED_PASSWORDS) for frame in self.page.frames if frame.url]
        picture: bytes = await result_of(self.page.screenshot(scale="css", mask=mask, mask_color="grey"))
        return picture
