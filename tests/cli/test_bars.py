import io

from rich.console import Console

from onelook import Choice, Noul, Response, Score
from onelook.cli.bars import show_response
from onelook.protocol.answers import ImageSize, Usage, answer


def shown(cases, encoding="utf-8", width=100):
    questions = {name: question for name, (question, _) in cases.items()}
    answers = {name: answer(*case) for name, case in cases.items()}
    usage = Usage(input_tokens=2000, x_computed_tokens=1100)
    response = Response(model="m", answers=answers, usage=usage, x_images=[ImageSize(width=64, height=32)])
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    show_response(response, questions, Console(file=file, width=width, color_system=None))
    return [line.rstrip() for line in file.buffer.getvalue().decode(encoding).splitlines()]


def test_each_kind_of_answer_has_bars_in_proportion():
    assert shown(
        {
            "next": (Choice(instructions="Save it", criteria=["Cancel", "Save"]), [0.25, 0.75]),
            "risk": (Score(criteria=["low", "high"]), [0, 1]),
            "open": (Noul(instructions="Open?"), [0.0625, 0.9375]),
        }
    ) == [
        "next  Save it",
        "  Save    ██████████████████        75.0%",
        "  Cancel  ██████                    25.0%",
        "  Save (confidence 0.50)",
        "",
        "risk",
        "  0 low                               0.0%",
        "  1 high  ████████████████████████  100.0%",
        "  score 1.00 (confidence 1.00)",
        "",
        "open  Open?",
        "  yes  █▌                         6.2%",
        "  no   ██████████████████████▌   93.8%",
        "  no",
        "",
        "1,100 of 2,000 prompt tokens computed, image seen at 64x32",
    ]


def test_the_unlikely_options_of_a_long_list_share_one_row():
    lines = shown({"q": (Choice(criteria=[f"o{index}" for index in range(51)]), [0.01] * 50 + [0.5])})
    assert [lines[1].split()[0], *lines[10].split()[:2], lines[10].split()[-1]] == ["o50", "(42", "others)", "42.0%"]


def test_a_requests_text_cannot_drive_the_terminal():
    words = "\x1b[2J[bold]:smile:\n"
    text = "\n".join(shown({words: (Choice(instructions=words, criteria=[words]), [1])}))
    assert text.count(r"\x1b[2J[bold]:smile:\n") == 4


def test_a_narrow_ascii_terminal_still_gets_the_figures():
    lines = shown({"q": (Choice(criteria=["é" * 30, "b"]), [1, 0])}, "ascii", width=30)
    assert lines[1].startswith(r"  \xe9")
    assert lines[1].endswith("##########  100.0%")
