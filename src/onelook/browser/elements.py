"""The controls that a user could act on right now: enabled, in the viewport, and not covered."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from playwright.sync_api import TimeoutError as PlaywrightTimeoutError

from onelook.browser.labels import label_controls
from onelook.browser.tree import CUA_ROLES, AriaNode, add_children, remove_passwords

_MOST_READINGS, _SETTLE_MILLISECONDS = 4, 150
"""A page whose controls are moving is read at most this often, with this pause between two readings."""
_INSPECT_FRAME = files(__package__).joinpath("inspect_frame.js").read_text("utf-8")


@dataclass(frozen=True)
class PageElement:
    role: str
    label: str
    action: str
    selector: str


async def result_of(call: Any) -> Any:
    """The result of a call to either of Playwright's APIs, so that code for both is written once."""
    return await call if inspect.isawaitable(call) else call


async def find_elements(page: Any, within: Any, taken: Sequence[str]) -> list[PageElement]:
    """The controls under the locator `within`, in reading order. No control gets a label that is in `taken`."""
    await result_of(page.wait_for_load_state("domcontentloaded"))  # the last click may have opened another page
    root, reached = await _settled_tree(page, within)
    controls = [node for node in root.walk() if node in reached]
    return [
        PageElement(
            role=CUA_ROLES.get(control.role, "Button"),
            label=label,
            action=_action(control, reached[control]["editable"]),
            selector=" >> ".join(filter(None, [f"aria-ref={control.ref}", reached[control]["label"]])),
        )
        for control, label in zip(controls, label_controls(root, controls, taken), strict=True)
    ]


async def _settled_tree(page: Any, within: Any) -> tuple[AriaNode, dict[AriaNode, dict[str, Any]]]:
    """The tree, and the controls in it that a click would reach.

    A control that is moving, as in a dialog that slides in, is no longer where the tree says and would be missed. So
    the page is read again until it holds still. One that never does is taken as it is.
    """
    for _ in range(_MOST_READINGS):
        places = _places(root := await _tree(page, within))
        reached = await _reachable(page, root, within)
        if _places(await _tree(page, within)) == places:
            break
        await result_of(page.wait_for_timeout(_SETTLE_MILLISECONDS))
    return root, reached


def _places(root: AriaNode) -> list[object]:
    return [(node.ref, node.box) for node in root.walk() if node.is_control]


async def _tree(page: Any, within: Any) -> AriaNode:
    root = AriaNode("root", "", None)
    add_children(root, await _snapshot(page, within))
    return root


async def _snapshot(page: Any, within: Any) -> Any:
    """Playwright waits out its whole timeout for a frame that has not loaded, such as a lazy one, and then omits it.

    With such a frame the timeout starts short, and grows only if the page itself needs longer.
    """
    for milliseconds in () if all(frame.url for frame in page.frames) else (500, 3000):
        with suppress(PlaywrightTimeoutError):
            return await result_of(within.aria_snapshot_json(mode="ai", boxes=True, timeout=milliseconds))
    return await result_of(within.aria_snapshot_json(mode="ai", boxes=True))


async def _reachable(page: Any, frame: AriaNode, anchor: Any) -> dict[AriaNode, dict[str, Any]]:
    """Ask the frame that `anchor` is in, and then its visible frames. It also takes passwords out of their names."""
    nodes = list(frame.walk(into_frames=False))[1:]
    asked = [node for node in nodes if node.is_control or (node.role == "iframe" and node.ref and node.children)]
    found = await result_of(anchor.evaluate(_INSPECT_FRAME, [node.box for node in asked]))
    remove_passwords(nodes, found["passwords"])
    reached: dict[AriaNode, dict[str, Any]] = {}
    for node, reach in zip(asked, found["reach"], strict=True):
        if node.role != "iframe":
            reached |= {node: reach} if reach else {}
        elif reach:
            reached |= await _reachable(page, node, page.locator(f"aria-ref={node.ref}").content_frame.locator(":root"))
        else:
            node.children.clear()  # its passwords are not known, so none of its text may be used
    return reached


def _action(control: AriaNode, editable: bool) -> str:
    if editable:
        return "fill"
    if control.role in ("checkbox", "switch", "radio") and not control.checked:
        return "check"
    is_select = control.role == "combobox" and any(node.role == "option" and not node.ref for node in control.walk())
    return "select" if is_select else "click"
