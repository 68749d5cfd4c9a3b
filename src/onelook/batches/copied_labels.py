"""A line's `expected` labels, copied into its row without overwriting what the user has typed there.

The row remembers a checksum of each label that was copied. A cell that still matches follows the line's
corrections. One that the user has changed or cleared since then is the user's.
"""

from collections.abc import Iterator
from contextlib import suppress

from onelook.batches.items import Item, checksum
from onelook.batches.labels import cell_text, read_cell, read_expected
from onelook.batches.sheet import KeyCell, Sheet
from onelook.batches.table import cell_name
from onelook.protocol.errors import RequestError
from onelook.protocol.questions import Question


def copy_labels(sheet: Sheet, row: int, item: Item) -> list[str]:
    """Write the item's labels and the row's key cell. Returns the cells that keep a typed label against a new one."""
    copied_before = sheet.key_cell(row).copied
    offered, copied, conflicts = dict(_usable_labels(item)), [], []
    for name, question in item.questions.items() if offered or copied_before else ():
        column = sheet.add_columns(name)[2]
        text, label = sheet.table.get(row, column), offered.get(name)
        if text and text != label:
            text = _as_written(text, question)
        is_copy = checksum(name, text) in copied_before
        if label is None:
            # The cell keeps its label, and can still be corrected once the line has a usable one again.
            copied += [checksum(name, text)] if is_copy else []
        elif checksum(name, label) in copied_before:
            # The line says nothing new, so any other text in the cell, or none, is the user's decision.
            copied.append(checksum(name, label))
        elif is_copy or not text:
            sheet.table.set(row, column, label)
            copied.append(checksum(name, label))
        elif text != label:
            conflicts.append(cell_name(row, column))
    sheet.set_key_cell(row, KeyCell(item.key, copied))
    return conflicts


def _usable_labels(item: Item) -> Iterator[tuple[str, str]]:
    """Each question id with the text of its cell. Faulty labels are left for `eval` on the lines to report."""
    for name, given in item.expected.items() if isinstance(item.expected, dict) else ():
        with suppress(RequestError):
            if label := read_expected({name: given}, item.questions).get(name):
                yield name, cell_text(label, item.questions[name])


def _as_written(text: str, question: Question) -> str:
    """Undo a spreadsheet's own spelling of a label, such as TRUE for yes."""
    try:
        return cell_text(read_cell(text, question), question)
    except RequestError:
        return text
