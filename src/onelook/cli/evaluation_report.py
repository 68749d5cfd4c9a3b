"""An evaluation, a comparison and a calibration as text."""

import json
from collections.abc import Iterable

from rich.console import Console

from onelook.batches.labels import outcome_names
from onelook.cli.bars import bar
from onelook.cli.terminal import printable
from onelook.measure.calibration import CalibrationFit
from onelook.measure.comparison import Change, Comparison
from onelook.measure.cross_validation import Candidate
from onelook.measure.dataset import Examples
from onelook.measure.evaluation import Evaluation, OperatingPoint, ScoredAnswer
from onelook.measure.metrics import Accuracy
from onelook.measure.threshold import Threshold, fewest_labels
from onelook.protocol.outcomes import Outcome, outcomes

_BAR_WIDTH = 20
_MOST_QUESTIONS = 20
_MOST_OUTCOMES = 10


def show_evaluation(evaluation: Evaluation, found: Examples) -> None:
    console, overall = Console(), evaluation.accuracy
    lines = [
        f"Accuracy           {_share(overall)}: {overall.right:,} of {overall.count:,}, with its 95% interval",
        f"Calibration error  {evaluation.calibration_error:.1%}",
        f"Brier score        {evaluation.brier_score:.4f}",
        *_operating_points(evaluation),
        *_reliability(evaluation, console),
        *_questions(evaluation),
        *_mistakes(evaluation, _Describer(found)),
        *_thresholds(evaluation),
    ]
    _show(lines)


def show_comparison(comparison: Comparison, found: Examples, other: str, most: int) -> None:
    changes = comparison.changes
    lines = [
        "",
        f"Against {other}: {len(changes):,} of {comparison.compared:,} answers differ",
        f"  Probabilities differ by {comparison.mean_shift:.2g} on average, and {comparison.largest_shift:.2g} at most",
    ]
    if comparison.unmatched:
        lines.append(f"  {comparison.unmatched:,} more have no counterpart there")
    if comparison.accuracy and comparison.other_accuracy:
        lines.append(f"  Accuracy here {_share(comparison.accuracy)}, there {_share(comparison.other_accuracy)}")
    describe = _Describer(found)
    for each in changes[:most]:
        here = f"{describe.outcomes(each, [each.answer])} ({each.probability:.3f})"
        there = f"{describe.outcomes(each, [each.other_answer])} ({each.other_probability:.3f})"
        lines.append(f"  {describe.place(each)}: here {here}, there {there}{describe.label(each)}")
    _show([*lines, *_more(len(changes), most)])


def show_calibration(fit: CalibrationFit) -> None:
    def biases(each: Candidate) -> str:
        if each.labels < each.labels_needed:
            return f"not tried: {each.labels:,} labels, and {each.labels_needed:,} would do"
        return "kept" if each.kept else "did not help"

    before, after, temperatures = fit.before, fit.after, fit.calibration.temperatures
    by_labels = sorted(fit.biases, key=lambda each: (not each.kept, -each.labels))
    _show(
        [
            f"{fit.labels:,} labels on {fit.screenshots:,} screenshots, cross-validated by screenshot",
            f"{'':<19}{'before':>8}{'after':>9}",
            f"Log loss           {before.log_loss:>8.4f}{after.log_loss:>9.4f}",
            f"Brier score        {before.brier_score:>8.4f}{after.brier_score:>9.4f}",
            f"Calibration error  {before.calibration_error:>8.1%}{after.calibration_error:>9.1%}",
            f"Accuracy           {before.accuracy:>8.1%}{after.accuracy:>9.1%}",
            "",
            "Temperatures, by type of question",
            *(
                f"  {each.name}: {f'{temperatures[each.name]:.3g}' if each.kept else 'did not help'}"
                for each in fit.temperatures
            ),
            "",
            "Biases, by question",
            *(f"  {each.name[:60]}: {biases(each)}" for each in by_labels[:_MOST_QUESTIONS]),
            *_more(len(by_labels), _MOST_QUESTIONS),
        ]
    )


def _show(lines: Iterable[str]) -> None:
    encoding = Console().encoding
    for line in lines:
        print(printable(line).rstrip().encode(encoding, "backslashreplace").decode(encoding))


def _operating_points(evaluation: Evaluation) -> list[str]:
    def cells(point: OperatingPoint) -> str:
        return f"{point.coverage:>8.1%}  {_share(point.accuracy) if point.accuracy else '':<24}"

    pairs = zip(evaluation.by_confidence, evaluation.by_probability, strict=True)
    return [
        "",
        f"{'Acting on':<11}{'confidence >= threshold':<36}probability >= threshold",
        f"threshold  {'coverage  accuracy':<36}coverage  accuracy",
        *(f"{left.threshold:>9g}  {cells(left)}  {cells(right)}" for left, right in pairs),
    ]


def _reliability(evaluation: Evaluation, console: Console) -> list[str]:
    lines = ["", "Reliability: a calibrated model's two bars are equally long"]
    for each in evaluation.reliability:
        head = f"{each.above:.1f} to {each.up_to:.1f} {each.accuracy.count:>9,} answers"
        for start, name, value in ((head, "probability", each.probability), ("", "accuracy", each.accuracy.value)):
            lines.append(f"  {start:<30}{name:<12}{bar(value * _BAR_WIDTH, console):<{_BAR_WIDTH}} {value:>6.1%}")
    return lines


def _questions(evaluation: Evaluation) -> list[str]:
    ranked = sorted(evaluation.by_question.items(), key=lambda pair: pair[1].value)
    lines = ["", "By question, worst first. A row is a label, and a column is an answer."]
    for name, own in ranked[:_MOST_QUESTIONS]:
        lines += ["", f"  {name[:60]}: {_share(own)} of {own.count:,}", *_confusion(evaluation.confusion[name])]
    return [*lines, *_more(len(ranked), _MOST_QUESTIONS)]


def _confusion(table: dict[str, dict[str, int]]) -> list[str]:
    """A table with too many outcomes to read gives way to a list of the most frequent mistakes."""
    names = list(table)
    if len(names) > _MOST_OUTCOMES:
        cells = [(count, label, answer) for label, row in table.items() for answer, count in row.items()]
        wrong = sorted((cell for cell in cells if cell[1] != cell[2]), key=lambda cell: -cell[0])[:_MOST_OUTCOMES]
        return [f"    {count:>6,}  {_short(answer)}, expected {_short(label)}" for count, label, answer in wrong]
    rows = [["", *(name[:16] for name in names)]]
    rows += [[label[:30], *(f"{row.get(answer, 0):,}" for answer in names)] for label, row in table.items() if row]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "    " + "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]) for row in rows
    ]


def _mistakes(evaluation: Evaluation, describe: _Describer) -> list[str]:
    lines = [
        f"  {each.confidence:.3f}  {describe.place(each)}: {describe.outcomes(each, [each.answer])}"
        + describe.label(each)
        for each in evaluation.mistakes
    ]
    return ["", "Most confident mistakes", *lines] if lines else []


def _thresholds(evaluation: Evaluation) -> list[str]:
    found = list(evaluation.thresholds.items())
    if not found:
        return []
    return [
        "",
        f"Thresholds for {found[0][1].target * 100:g}% accuracy, each with 95% confidence",
        *(f"  {name[:60]}: {_threshold(each)}" for name, each in found[:_MOST_QUESTIONS]),
        *_more(len(found), _MOST_QUESTIONS),
    ]


def _threshold(found: Threshold) -> str:
    if found.accuracy:
        right = f"{found.accuracy.right:,} of {found.accuracy.count:,} right"
        return f"probability >= {found.threshold!r} covers {found.coverage:.1%} of cases ({right})"
    if found.labels_needed:
        return f"too few labels ({found.labels:,}); about {found.labels_needed:,} like these would do"
    if found.labels < fewest_labels(found.target):
        return f"too few labels ({found.labels:,}); it takes at least {fewest_labels(found.target):,}, all right"
    return "none; even the most probable quarter of the answers is wrong too often"


def _more(count: int, shown: int) -> list[str]:
    return [f"  and {count - shown:,} more, in --json"] if count > shown else []


class _Describer:
    """Names an answer's place and its outcomes as the user's own file does."""

    def __init__(self, found: Examples) -> None:
        self._unit, self._questions = found.unit, {example.line: example.questions for example in found.examples}

    def place(self, each: ScoredAnswer | Change) -> str:
        return f"{self._unit} {each.line}{'' if each.id is None else f' ({_short(each.id)})'}, {each.question[:60]}"

    def outcomes(self, each: ScoredAnswer | Change, chosen: Iterable[Outcome]) -> str:
        question = self._questions[each.line].get(each.question)  # a bare file of answers holds no questions
        names = dict(zip(outcomes(question), outcome_names(question), strict=True)) if question else {}
        return " or ".join(_short(names.get(outcome, outcome)) for outcome in chosen)

    def label(self, each: ScoredAnswer | Change) -> str:
        return f", expected {self.outcomes(each, each.expected)}" if each.expected else ""


def _share(accuracy: Accuracy) -> str:
    return f"{accuracy.value:.1%} ({accuracy.low:.1%} to {accuracy.high:.1%})"


def _short(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
