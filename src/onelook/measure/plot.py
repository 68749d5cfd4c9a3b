"""An evaluation as a picture: the reliability diagram, and accuracy against coverage."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from onelook.measure.evaluation import Accuracy, Evaluation

_SIDE, _MARGIN = 1200, 240  # of a panel, at twice the saved size, since Pillow does not smooth lines
_INK, _GRID, _GUIDE, _DATA = "#222222", "#e4e4e4", "#999999", "#1f6fd0"


def save_plot(evaluation: Evaluation, path: Path) -> None:
    picture = Image.new("RGB", (2 * (_SIDE + 2 * _MARGIN), _SIDE + 2 * _MARGIN), "white")
    draw = ImageDraw.Draw(picture)
    _reliability(_Panel(draw, _MARGIN, floor=0), evaluation)
    lowest = min(cut.accuracy.low for cut in evaluation.by_confidence if cut.accuracy)
    floor = max(level for level in (0, 0.5, 0.75, 0.9, 0.95) if level <= lowest)
    _coverage(_Panel(draw, _SIDE + 3 * _MARGIN, floor), evaluation)
    picture.reduce(2).save(path, "PNG")


class _Panel:
    """Shares from 0 to 1 across, and accuracy from `floor` to 1 upwards."""

    def __init__(self, draw: ImageDraw.ImageDraw, left: int, floor: float) -> None:
        self._draw, self._left, self._floor = draw, left, floor

    def frame(self, title: str, across: str, note: str) -> None:
        for step in range(6):
            x, y = step / 5, self._floor + (1 - self._floor) * step / 5
            self.line([(x, self._floor), (x, 1)], _GRID)
            self.line([(0, y), (1, y)], _GRID)
            self.text(f"{x:.0%}", (x, self._floor), (0, 45))
            self.text(f"{y:.0%}", (0, y), (-70, 0))
        self.text(title, (0.5, 1), (0, -150), size=52)
        self.text("Accuracy", (0, 1), (-70, -65))
        self.text(across, (0.5, self._floor), (0, 110))
        self.text(note, (0.5, self._floor), (0, 175), _GUIDE)

    def line(self, points: list[tuple[float, float]], colour: str) -> None:
        self._draw.line([self._place(*point) for point in points], colour, 4)

    def point(self, x: float, accuracy: Accuracy, label: str) -> None:
        self.line([(x, accuracy.low), (x, accuracy.high)], _DATA)
        self._draw.circle(self._place(x, accuracy.value), 12, _DATA)
        self.text(label, (x, accuracy.high), (0, -26), _DATA, size=30)

    def text(
        self, words: str, point: tuple[float, float], shift: tuple[int, int], colour: str = _INK, size: int = 38
    ) -> None:
        x, y = self._place(*point)
        self._draw.text((x + shift[0], y + shift[1]), words, colour, ImageFont.load_default(size), anchor="mm")

    def _place(self, x: float, y: float) -> tuple[float, float]:
        return self._left + x * _SIDE, _MARGIN + (1 - y) / (1 - self._floor) * _SIDE


def _reliability(panel: _Panel, evaluation: Evaluation) -> None:
    title = f"Reliability: calibration error {evaluation.calibration_error:.1%}"
    panel.frame(title, "Probability of the answer", "Bins with their sizes and 95% intervals. Grey: calibrated.")
    panel.line([(0, 0), (1, 1)], _GUIDE)
    for each in evaluation.reliability:
        panel.point(each.probability, each.accuracy, f"{each.accuracy.count:,}")


def _coverage(panel: _Panel, evaluation: Evaluation) -> None:
    panel.frame("Accuracy against coverage", "Share of answers acted on", "Confidence thresholds, with 95% intervals.")
    points = [(cut.coverage, cut.accuracy, cut.threshold) for cut in evaluation.by_confidence if cut.accuracy]
    panel.line([(x, accuracy.value) for x, accuracy, _ in points], _DATA)
    labelled = 2.0
    for x, accuracy, threshold in points:
        has_room = labelled - x > 0.07
        panel.point(x, accuracy, f"{threshold:g}" if has_room else "")
        labelled = x if has_room else labelled
