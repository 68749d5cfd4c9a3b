"""`onelook train`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onelook.cli.batch_progress import show_remarks, showing_progress
from onelook.cli.options import AllowFolderFlag, ModelOptions, flag_name, import_engine, with_model_options
from onelook.cli.terminal import printable, say
from onelook.protocol.errors import OnelookError, SetupError
from onelook.train.settings import ALPHA, RANK, Settings

if TYPE_CHECKING:
    from onelook.train.steps import HeldOutScore

_ONLY_FOR_ANSWERING = frozenset({"calibration", "reference", "max_request_tokens"})


@with_model_options
def train(
    options: ModelOptions,
    source: Annotated[Path, typer.Argument(metavar="LABELS", help="A labelled sheet or JSON lines, as for `eval`.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new folder for the adapter.", show_default=False)],
    epochs: Annotated[int, typer.Option(help="How often to go through the screenshots.")] = Settings.epochs,
    learning_rate: Annotated[float, typer.Option(help="Adam's step size.")] = Settings.learning_rate,
    hold_out: Annotated[float, typer.Option(help="The share of screenshots kept to measure on.")] = Settings.hold_out,
    freeze_vision: Annotated[
        bool, typer.Option("--freeze-vision", help="Train only the decoder, and encode each screenshot once.")
    ] = False,
    rank: Annotated[int | None, typer.Option(help="A new adapter's rank.", show_default=str(RANK))] = None,
    alpha: Annotated[float | None, typer.Option(help="A new adapter's alpha.", show_default=f"{ALPHA:g}")] = None,
    seed: Annotated[int, typer.Option(help="Decides what is held out, and every shuffle.")] = Settings.seed,
    recompute: Annotated[
        bool | None, typer.Option(help="Run every layer twice to save memory, or none.", show_default="as needed")
    ] = None,
    allow_folder: AllowFolderFlag = None,
) -> None:
    """Teach the model your own screens: train a LoRA adapter on labelled answers. Run it again to resume."""
    settings = Settings(epochs, learning_rate, hold_out, freeze_vision, rank, alpha, seed, recompute)
    if unused := sorted(options.given & _ONLY_FOR_ANSWERING):
        raise SetupError(f"{flag_name(unused[0])} does not apply to training")
    from onelook.measure.examples import read_examples
    from onelook.measure.extras import import_extra

    import_extra("safetensors", "train", "training")
    found = read_examples(source, allow_folder or ())
    show_remarks(found.notes, [])
    import_engine()
    from onelook.train import training

    try:
        scores = training.train(found, out, options, settings, _TerminalReporter())
    except KeyboardInterrupt:
        say("Stopped. Run the same command again to resume.")
        raise
    if not (best := training.best_epoch(scores)):
        raise OnelookError(
            f"no epoch did better on the held-out questions, so no adapter was written. {_advice(scores, settings)}"
        )
    print(printable(f"Kept epoch {best} in {out}. Use it with --adapter {out}"))


def _advice(scores: list[HeldOutScore], settings: Settings) -> str:
    before, last = scores[0], scores[-1]
    if before.right == before.questions:
        return "The model already answers all of them rightly: label screens that it gets wrong."
    lower, higher = (f"--learning-rate {settings.learning_rate * factor:g}" for factor in (0.1, 10))
    if len(scores) <= settings.epochs or not last.log_loss <= 1.1 * before.log_loss:
        return f"Training made it worse: look for wrong labels, label more screens, or try {lower}."
    return f"Training changed little: try {higher} or more --epochs, or label more screens."


class _TerminalReporter:
    """The figures go to stdout, and all else to stderr."""

    def note(self, text: str) -> None:
        say(text)

    @contextmanager
    def progress(self, title: str, done: int, total: int) -> Iterator[Callable[[], None]]:
        with showing_progress(title) as shown:
            counts = iter(range(done + 1, total + 1))
            shown.progress(done, total)
            yield lambda: shown.progress(next(counts), total)

    def score(self, epoch: int, score: HeldOutScore) -> None:
        when = f"Epoch {epoch}" if epoch else "Before"
        right = f"{score.right / score.questions:6.1%} right ({score.right:,} of {score.questions:,} held out)"
        print(f"{when:<9}{right}, log loss {score.log_loss:.3f}", flush=True)
