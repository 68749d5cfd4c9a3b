"""Answers as probability bars."""

from collections.abc import Iterator, Mapping

from rich.console import Console
from rich.table import Table
from rich.text import Text

from onelook.cli.terminal import printable
from onelook.protocol.answers import Answer, ChoiceAnswer, NoulAnswer, Response
from onelook.protocol.image import REFERENCE
from onelook.protocol.questions import Question

_BAR_WIDTH = 24
_MOST_ROWS = 10
_EIGHTHS = " ▏▎▍▌▋▊▉"


def show_response(
    response: Response, questions: Mapping[str, Question], console: Console | None = None, heading: str = ""
) -> None:
    """Print every answer under its question, then what the request cost."""
    console = console or Console()
    if heading:
        console.print(Text(f"\n== {_one_line(heading, console)}", "bold"), soft_wrap=True)
    for name, answer in response.answers.items():
        instructions = questions[name].instructions
        asked = f"  {_one_line(instructions, console)}" if instructions else ""
        console.print(Text.assemble((_one_line(name, console), "bold"), asked))
        console.print(_table(answer, console))
        console.print(Text(f"  {_summary(answer, console)}\n", "dim"))
    console.print(Text(cost(response), "dim"))


def _table(answer: Answer, console: Console) -> Table:
    rows = list(_rows(answer))
    best = max(range(len(rows)), key=lambda index: rows[index][1])
    if len(rows) > _MOST_ROWS:
        rest = rows[_MOST_ROWS - 1 :]
        rows[_MOST_ROWS - 1 :] = [(f"({len(rest)} others)", sum(probability for _, probability in rest))]
    width = min(_BAR_WIDTH, console.width // 3)
    table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    table.add_column(overflow="fold", max_width=48)
    table.add_column(no_wrap=True, overflow="crop")
    table.add_column(no_wrap=True, overflow="crop", justify="right")
    for index, (label, probability) in enumerate(rows):
        cells = Text(bar(probability * width, console).ljust(width), "green" if index == best else "blue")
        table.add_row(
            Text(_one_line(label, console)), cells, f"{probability:.1%}", style="bold" if index == best else ""
        )
    return table


def _rows(answer: Answer) -> Iterator[tuple[object, float]]:
    if isinstance(answer, NoulAnswer):
        yield from (("yes", answer.noul), ("no", 1 - answer.noul))
    elif isinstance(answer, ChoiceAnswer):
        yield from sorted(answer.probabilities.items(), key=lambda row: -row[1])
    else:
        yield from ((f"{level} {answer.legend[level]}", value) for level, value in answer.probabilities.items())


def _summary(answer: Answer, console: Console) -> str:
    if isinstance(answer, NoulAnswer):
        return "yes" if answer.noul >= 0.5 else "no"
    result = _one_line(answer.choice, console) if isinstance(answer, ChoiceAnswer) else f"score {answer.score:.2f}"
    return f"{result} (confidence {answer.confidence:.2f})"


def bar(cells: float, console: Console) -> str:
    if not console.encoding.startswith("utf"):
        return "#" * round(cells)
    whole, eighths = divmod(round(cells * 8), 8)
    return "█" * whole + _EIGHTHS[eighths].strip()


def _one_line(content: object, console: Console) -> str:
    """One short line that the terminal can show, and cannot be driven by."""
    text = REFERENCE.sub("[image]", str(content))
    text = printable(text if len(text) <= 200 else f"{text[:197]}...")
    return text.encode(console.encoding, "backslashreplace").decode(console.encoding)


def cost(response: Response) -> str:
    usage = response.usage
    facts = [f"{usage.x_computed_tokens:,} of {usage.input_tokens:,} prompt tokens computed"]
    facts += [f"image seen at {size.width}x{size.height}" for size in response.x_images]
    if response.x_seconds:
        facts.append(f"{sum(response.x_seconds.values()):.2f} s")
    return ", ".join(facts)
