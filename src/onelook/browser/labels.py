"""A short label for each control of a page, which no other control has."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence

from onelook.browser.tree import AriaNode
from onelook.protocol.image import REFERENCE

_LONGEST_NAME, _LONGEST_CONTEXT = 100, 60


def label_controls(root: AriaNode, controls: Sequence[AriaNode], taken: Sequence[str] = ()) -> list[str]:
    """Controls with equal names get their row or section in brackets, and a number if even that is equal."""
    names = {control: _text(control, _LONGEST_NAME) for control in controls}
    groups = defaultdict(list)
    for control, name in names.items():
        groups[name].append(control)
    headings = _headings_above(root)
    contexts: dict[AriaNode, list[str]] = {control: [] for control in controls}
    for name, group in groups.items():
        if len(group) == 1 and name:
            continue
        # Buttons that rows repeat, such as "Delete", say nothing about a row. A link with a person's name does.
        repeated = {
            other
            for other, members in groups.items()
            if len(members) > 1 and (members[0].role == "button" or len(members) >= len(group))
        }
        members_under = Counter(ancestor for control in group for ancestor in control.ancestors())
        candidates = {
            control: (_row(control, members_under, repeated), _section(control), headings[control]) for control in group
        }
        _tell_apart(group, candidates, contexts, level=0, needs_one=not name)
    labels = [_join(names[control], contexts[control]) for control in controls]
    return _numbered(labels, taken)


def _tell_apart(
    group: list[AriaNode],
    candidates: dict[AriaNode, tuple[str, str, str]],
    contexts: dict[AriaNode, list[str]],
    level: int,
    needs_one: bool,
) -> None:
    """Add the contexts that split the group, nearest first. A control without a name needs one in any case."""
    if level == 3 or (len(group) == 1 and not needs_one):
        return
    parts = defaultdict(list)
    for control in group:
        parts[candidates[control][level]].append(control)
    for context, part in parts.items():
        if context and (len(parts) > 1 or needs_one):
            for control in part:
                contexts[control].append(context)
        _tell_apart(part, candidates, contexts, level + 1, needs_one and not context)


def _row(control: AriaNode, members_under: Counter[AriaNode], repeated: Container[str]) -> str:
    """The text of the nearest row, card or list item: an ancestor that holds no other control of this name."""
    for ancestor in control.ancestors():
        if members_under[ancestor] > 1:
            break
        if text := _text(ancestor, _LONGEST_CONTEXT, repeated):
            return text
    return ""


def _section(control: AriaNode) -> str:
    return next((_clean(each.name, _LONGEST_CONTEXT) for each in control.ancestors() if each.name), "")


def _headings_above(root: AriaNode) -> dict[AriaNode, str]:
    headings, latest = {}, ""
    for node in root.walk():
        if node.role == "heading":
            latest = _text(node, _LONGEST_CONTEXT)
        headings[node] = latest
    return headings


def _text(node: AriaNode, longest: int, without: Container[str] = ()) -> str:
    """The node's name or, if it has none, the start of the text inside it."""
    text = ""
    for piece in _pieces(node):
        if _clean(piece, _LONGEST_NAME) not in without:
            text += f" {piece}"
        if len(text) > 2 * longest:
            break
    return _clean(text, longest)


def _pieces(node: AriaNode) -> Iterator[str]:
    if node.name.strip():
        yield node.name
    elif node.role != "combobox":  # its children are all the values that it could have
        for child in node.children:
            yield from _pieces(child)


def _clean(text: str, longest: int) -> str:
    """Cua's prompt puts a label between quotes on one line, unescaped, so a page must not be able to end either."""
    text = "".join(char if char.isprintable() else " " for char in text[: 4 * longest])
    text = " ".join(REFERENCE.sub("[image]", text).replace('"', "'").split())
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def _join(name: str, contexts: list[str]) -> str:
    """A heading's or a cell's accessible name ends with those of the controls in it, which need not be said twice."""
    context = ", ".join(dict.fromkeys(each.removesuffix(f" {name}") for each in contexts))
    return f"{name} ({context})" if name and context else name or context or "unlabelled"


def _numbered(labels: list[str], taken: Sequence[str]) -> list[str]:
    counts = Counter([*labels, *taken])
    used, result = set(counts), []
    for label in labels:
        if counts[label] > 1:
            label = next(new for number in range(1, len(used) + 2) if (new := f"{label} #{number}") not in used)
            used.add(label)
        result.append(label)
    return result
