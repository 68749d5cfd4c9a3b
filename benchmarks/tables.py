"""Markdown tables, in the form that the docs hold."""

from collections.abc import Iterable, Sequence


def table(head: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join([table_row(head), "|---" * len(head) + "|", *map(table_row, rows)])


def table_row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def print_table(head: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print each row as soon as it is measured, so that an interrupted run keeps what it has."""
    print(table(head, []), flush=True)
    for cells in rows:
        print(table_row(cells), flush=True)
    print()
