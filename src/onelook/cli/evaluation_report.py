"""An evaluation as text."""

import json

from rich.console import Console

from onelook.cli.bars import bar
from onelook.cli.terminal import printable
from onelook.measure.evaluation import Accuracy, Cut, Evaluation

_BAR_WIDTH = 20
_MOST_QUESTIONS = 20


def show_evaluation(evaluation: Evaluation) -> None:
    console, overall = Console(), evaluation.accuracy
    lines = [
        f"Accuracy           {_share(overall)}: {overall.right:,} of {overall.count:,}, with its 95% interval",
        f"Calibration error  {evaluation.calibration_error:.1%}",
        f"Brier score        {evaluation.brier_score:.4f}",
        *_thresholds(evaluation),
        *_reliability(evaluation, console),
        *_questions(evaluation),
        *_mistakes(evaluation),
    ]
    for line in lines:
        print(printable(line).rstrip().encode(console.encoding, "backslashreplace").decode(console.encoding))


def _thresholds(evaluation: Evaluation) -> list[str]:
    def cells(cut: Cut) -> str:
        return f"{cut.coverage:>8.1%}  {_share(cut.accuracy) if cut.accuracy else '':<24}"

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
    lines = [f"  {_share(own):<25}{own.count:>9,}  {name[:60]}" for name, own in ranked[:_MOST_QUESTIONS]]
    more = [f"  and {len(ranked) - len(lines):,} more, in --json"] * (len(ranked) > len(lines))
    return ["", "By question id, worst first", *lines, *more] if len(ranked) > 1 else []


def _mistakes(evaluation: Evaluation) -> list[str]:
    lines = [
        f"  {each.confidence:.3f}  line {each.line}{'' if each.id is None else f' (id {_short(each.id)})'}, "
        f"{each.question[:60]}: {_short(each.answer)}, expected {' or '.join(map(_short, each.expected))}"
        for each in evaluation.mistakes
    ]
    return ["", "Most confident mistakes", *lines] if lines else []


def _share(accuracy: Accuracy) -> str:
    return f"{accuracy.value:.1%} ({accuracy.low:.1%} to {accuracy.high:.1%})"


def _short(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
