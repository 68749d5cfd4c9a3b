"""A CSV file as a spreadsheet saves it, which can be written back with all that the user put in it."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from onelook.batches.files import replacing
from onelook.protocol.errors import SetupError

NAME_COLUMNS = ("file", "id")
_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 100
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r']")
# A spreadsheet would save 007 as 7, 1/2 and March 1 as dates, and a long number with an exponent.
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_NUMBER_OR_DATE = re.compile(rf"(?=\D*\d)(?:[\d\s.,:/%$€£()+-]|(?<=\d)[et]|{_MONTH}|[ap]m)++", re.IGNORECASE)
_SMALL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,10}")


@dataclass
class Table:
    """`rows` is the whole file, so that index 0 is the row that a spreadsheet numbers 1. Titles precede `header`."""

    path: Path
    rows: list[list[str]] = field(default_factory=lambda: [[]])
    header: int = 0
    delimiter: str = ","
    on_disk: bytes = b""
    """The file as it was read, by which `save` notices that another program has saved it since."""

    def body(self) -> range:
        return range(self.header + 1, len(self.rows))

    def columns(self) -> list[str]:
        return [self.get(self.header, column) for column in range(len(self.rows[self.header]))]

    def find_column(self, name: str) -> int | None:
        """The column of this name, or else the one that differs only in letter case or in spaces for underscores."""
        for normalise in (str, plain_title):
            found = [index for index, title in enumerate(self.columns()) if normalise(title) == normalise(name)]
            if len(found) > 1:
                cells = " and ".join(cell_name(self.header, column) for column in found)
                raise SetupError(f"{self.path} has the column {name} more than once, in {cells}: keep one")
            if found:
                return found[0]
        return None

    def add_column(self, name: str) -> int:
        """It goes to the right of every cell, also of notes in a column without a title."""
        column = max(map(len, self.rows[self.header :]))
        self.set(self.header, column, name)
        return column

    def add_row(self) -> int:
        self.rows.append([])
        return len(self.rows) - 1

    def get(self, row: int, column: int | None) -> str:
        cells = self.rows[row]
        return "" if column is None or column >= len(cells) else cells[column].strip().removeprefix("'").strip()

    def set(self, row: int, column: int, text: str) -> None:
        """An apostrophe goes before text that a spreadsheet would run as a formula, or rewrite as a number or date."""
        at_risk = _FORMULA.match(text) or _NUMBER_OR_DATE.fullmatch(text)
        self.set_raw(row, column, f"'{text}" if at_risk and not _SMALL_INTEGER.fullmatch(text) else text)

    def set_raw(self, row: int, column: int, text: str) -> None:
        cells = self.rows[row]
        cells += [""] * (column + 1 - len(cells))
        cells[column] = text

    def place(self, row: int, column: int) -> str:
        return f"{self.path}, cell {cell_name(row, column)}"

    def save(self) -> None:
        width, text = max(map(len, self.rows[self.header :])), io.StringIO()
        plain = csv.writer(text, delimiter=self.delimiter)
        # Spreadsheets may split at other delimiters than ours, and a formula could follow one.
        quoted = csv.writer(text, delimiter=self.delimiter, quoting=csv.QUOTE_ALL)
        for index, cells in enumerate(self.rows):
            writer = quoted if re.search(r"[,;\t]\s*[=+\-@]|[;\t]", "\0".join(cells)) else plain
            writer.writerow(cells + [""] * (width - len(cells)) if index >= self.header else cells)
        with replacing(self.path) as file:
            # Excel reads a file without a byte-order mark in the system's legacy encoding.
            file.write(text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig"))
            if _read_bytes(self.path) != self.on_disk:
                raise SetupError(f"{self.path} was saved just as this run updated it, and stays as saved: run again")


def read_table(path: Path) -> Table:
    """The header is the first row that has a `file` or `id` column. It also shows which delimiter is in use.

    A file that is missing or empty gives an empty table.
    """
    if not (data := _read_bytes(path)):
        return Table(path, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f'{path} is not UTF-8 text (line {line}): save it as "CSV UTF-8"') from None
    headers = [header for delimiter in _DELIMITERS for header in _headers(text, delimiter)]
    if not headers:
        raise SetupError(f"{path} has no column named `file` or `id`, as a sheet from `onelook batch` has")
    _, header, delimiter = min(headers, key=lambda header: header[:2])
    rows: list[list[str]] = []
    try:
        for cells in _reader(text, delimiter, strict=True):
            rows.append(cells)
    except csv.Error as error:
        raise SetupError(f"{path}, row {len(rows) + 1}: {error}; is a quotation mark left open?") from None
    return Table(path, rows, header, delimiter, data)


def cell_name(row: int, column: int) -> str:
    letters, rest = "", column + 1
    while rest:
        rest, digit = divmod(rest - 1, 26)
        letters = chr(ord("A") + digit) + letters
    return f"{letters}{row + 1}"


def _read_bytes(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _headers(text: str, delimiter: str) -> Iterator[tuple[bool, int, str]]:
    """Rows that could be the header. One with a column of labels beats a title row that merely says "File"."""
    try:
        for index, cells in enumerate(islice(_reader(text, delimiter, strict=False), _MOST_TITLE_ROWS)):
            titles = [plain_title(cell) for cell in cells]
            if any(title in NAME_COLUMNS for title in titles):
                yield not any(title.endswith("_expected") for title in titles), index, delimiter
    except csv.Error:  # under the wrong delimiter, a quotation mark may seem to stay open
        return


def _reader(text: str, delimiter: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)


def plain_title(title: str) -> str:
    return "_".join(title.casefold().split())
