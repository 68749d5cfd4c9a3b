"""The flags that `batch`, `eval` and `calibrate` share, and the model or the answers that they lead to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onelook.cli.batch_progress import showing_progress
from onelook.cli.options import ModelOptions, flag_name
from onelook.cli.remote import connect
from onelook.protocol.errors import SetupError

if TYPE_CHECKING:
    from onelook.client import Client
    from onelook.engine.engine import Engine
    from onelook.measure.dataset import Examples

InFlightFlag = Annotated[int, typer.Option(min=1, max=1024, help="Requests in flight. Raise it for a large cluster.")]
LabelsArgument = Annotated[
    Path, typer.Argument(metavar="SHEET.csv|LABELLED.jsonl", help="A batch's sheet, or requests with `expected`.")
]
AnswersFlag = Annotated[
    Path | None,
    typer.Option(metavar="OUT", help="Use what `onelook batch` wrote there, and load no model.", show_default=False),
]


@dataclass(frozen=True)
class ModelAccess:
    """How a command reaches a model, if it needs one."""

    options: ModelOptions
    url: str | None
    api_key: str | None
    orders: int | None
    in_flight: int

    @contextmanager
    def open(self) -> Iterator[Engine | Client]:
        if self.url is None:
            with self.options.load() as engine:
                yield engine
        else:
            with connect(self.options, self.url, self.api_key) as (client, _):
                yield client

    def examples(self, labels: Path, answers: Path | None, allowed: list[Path], unlabelled_too: bool) -> Examples:
        """Stored answers if there are any, under `--calibration` if it is set. Otherwise the model is asked."""
        from onelook.measure.examples import Asker, has_stored_answers, read_answered
        from onelook.measure.recalibration import recalibrated

        if answers is None and not has_stored_answers(labels):
            asker = Asker(labels, allowed, unlabelled_too)
            with self.open() as engine, showing_progress() as callbacks:
                return asker.ask(engine, self.orders, self.in_flight, callbacks)
        flags = [*map(flag_name, sorted(self.options.given - {"calibration"}))]
        flags += ["--url"] * (self.url is not None) + ["--orders"] * (self.orders is not None)
        if flags:
            raise SetupError(
                f"stored answers are scored as they are, so {', '.join(flags)} cannot apply: give that to "
                "`onelook batch`, with another output"
            )
        found = read_answered(labels, answers, allowed)
        return found if self.options.calibration is None else recalibrated(found, self.options.calibration)
