"""An evaluation as a picture: the reliability diagram, and accuracy against coverage."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from onelook.batches.files import check_folder
from onelook.batches.run import PathName
from onelook.measure.evaluation import Evaluation
from onelook.measure.extras import import_extra
from onelook.measure.metrics import Accuracy
from onelook.protocol.errors import SetupError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".pdf")
_ROOM_FOR_A_LABEL = 0.07


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise SetupError(f"the plot's name must end in {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}")
    check_folder(path)
    import_extra("matplotlib", "plot", "--plot")


def save_plot(evaluation: Evaluation, path: PathName) -> None:
    check_plot(Path(path))
    from matplotlib.figure import Figure  # not pyplot, which would look for a display
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(12, 5.5), dpi=140, layout="constrained")
    left, right = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    _reliability(left, evaluation)
    _coverage(right, evaluation)
    for axes in (left, right):
        axes.set(ylabel="Accuracy, with its 95% interval", xlim=(-0.03, 1.03))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    figure.savefig(path)


def _reliability(axes: Axes, evaluation: Evaluation) -> None:
    title = f"Reliability: calibration error {evaluation.calibration_error:.1%}"
    axes.set(title=title, xlabel="Probability of the answer, in bins labelled with their sizes")
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--", label="Calibrated")
    axes.legend(loc="lower right")
    _points(axes, [(each.probability, each.accuracy, f"{each.accuracy.count:,}") for each in evaluation.reliability])


def _coverage(axes: Axes, evaluation: Evaluation) -> None:
    axes.set(title="Accuracy against coverage", xlabel="Share of answers acted on, labelled with confidence thresholds")
    points, last_labelled = [], 2.0
    for point in evaluation.by_confidence:
        if point.accuracy:
            has_room = last_labelled - point.coverage > _ROOM_FOR_A_LABEL
            points.append((point.coverage, point.accuracy, f"{point.threshold:g}" if has_room else ""))
            last_labelled = point.coverage if has_room else last_labelled
    _points(axes, points, "o-")


def _points(axes: Axes, points: Sequence[tuple[float, Accuracy, str]], style: str = "o") -> None:
    across, accuracies, _ = zip(*points, strict=True)
    bars = [[each.value - each.low for each in accuracies], [each.high - each.value for each in accuracies]]
    axes.errorbar(across, [each.value for each in accuracies], bars, fmt=style, capsize=3)
    for x, accuracy, label in points:
        axes.annotate(label, (x, accuracy.high), xytext=(0, 4), textcoords="offset points", ha="center", size=8)
