"""A page's accessibility tree, as Playwright's `aria_snapshot_json` gives it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

# The roles that can be acted on, each with its name in Cua's prompts, which follow Windows UI Automation.
CUA_ROLES = {
    "button": "Button",
    "link": "Link",
    "textbox": "Edit",
    "searchbox": "Edit",
    "spinbutton": "Edit",
    "checkbox": "CheckBox",
    "switch": "CheckBox",
    "radio": "RadioButton",
    "combobox": "ComboBox",
    "slider": "Slider",
    "tab": "TabItem",
    "option": "ListItem",
    "treeitem": "TreeItem",
    "menuitem": "MenuItem",
    "menuitemcheckbox": "MenuItem",
    "menuitemradio": "MenuItem",
}
_FIELDS = ("textbox", "searchbox", "spinbutton", "combobox", "slider")


@dataclass(eq=False)
class AriaNode:
    """An element, or a run of text. A field's value is never read into one."""

    role: str
    name: str
    parent: AriaNode | None
    children: list[AriaNode] = field(default_factory=list)
    ref: str | None = None
    """Playwright's handle on the element. One that is not drawn, or ignores the pointer, has none."""
    box: dict[str, float] | None = None
    checked: bool = False
    enabled: bool = True
    looks_clickable: bool = False

    def walk(self, into_frames: bool = True) -> Iterator[AriaNode]:
        """This node and those under it, in reading order."""
        stack = [self]
        while stack:
            yield (node := stack.pop())
            if into_frames or node.role != "iframe" or node is self:
                stack += reversed(node.children)

    def ancestors(self) -> Iterator[AriaNode]:
        node = self
        while node.parent:
            yield (node := node.parent)

    @property
    def is_control(self) -> bool:
        """A plain element with a pointer cursor counts too, unless it only wraps real controls."""
        if not (self.ref and self.enabled):
            return False
        if self.role in CUA_ROLES:
            return True
        return self.looks_clickable and not any(node.role in CUA_ROLES for node in self.walk())


def add_children(parent: AriaNode, snapshot: Iterable[dict[str, Any] | str]) -> None:
    for entry in snapshot:
        if isinstance(entry, str):
            parent.children.append(AriaNode("text", entry, parent))
            continue
        role, name = entry["role"], entry.get("name") or entry.get("placeholder", "")
        # The <summary> of a <details> has no role of its own: it appears as a named child of a group.
        is_summary = role == "generic" and bool(name) and parent.role == "group"
        node = AriaNode(
            role,
            name,
            parent,
            ref=entry.get("ref"),
            box=entry.get("box"),
            checked=entry.get("checked") is True,
            enabled=parent.enabled and not entry.get("disabled"),
            looks_clickable=entry.get("cursor") == "pointer" or is_summary,
        )
        parent.children.append(node)
        inside = entry.get("children") or [entry.get("text", "")]
        add_children(node, [each for each in inside if each and not (role in _FIELDS and isinstance(each, str))])


def remove_passwords(nodes: Iterable[AriaNode], passwords: Iterable[str]) -> None:
    """An element that is labelled by a field, or contains one, has the field's value in its accessible name.

    A very short password is removed only where it stands as a word, or it would eat letters of every label.
    """
    values = sorted({" ".join(password.split()) for password in passwords} - {""}, key=len, reverse=True)
    if values:
        found = re.compile("|".join(re.escape(v) if len(v) > 3 else rf"(?<!\S){re.escape(v)}(?!\S)" for v in values))
        for node in nodes:
            node.name = found.sub("", node.name)
