"""The chart of a run, as SVG: a bar for each median, and a line across its end for the range."""

from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.peers.report import Contest, seconds
from benchmarks.timing import Samples, figure

WIDTH, LABEL_WIDTH, LONGEST_BAR = 720, 150, 490
HEADING_HEIGHT, ROW_HEIGHT, BAR_HEIGHT = 30, 21, 17
COLOURS = {"onelook": "#2f6fed", "onelook int8": "#14a38b"}
PEER_COLOUR = "#8d96a6"


def chart(contests: Sequence[Contest]) -> str:
    """Each workload has a scale of its own."""
    shapes, top = [], 0
    for contest in contests:
        for workload in contest.workloads:
            heading = escape(f"{workload}, {contest.title}")
            shapes.append(f'<text x="12" y="{top + HEADING_HEIGHT - 8}" font-weight="bold">{heading}</text>')
            top += HEADING_HEIGHT
            bars = {contender.name: seconds(contender, workload) for contender in contest.contenders}
            scale = LONGEST_BAR / max(map(max, bars.values()))
            for name, samples in bars.items():
                shapes.extend(_bar(name, samples, scale, top))
                top += ROW_HEIGHT
    size = f'width="{WIDTH}" height="{top + 12}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def _bar(name: str, samples: Samples, scale: float, top: int) -> Iterator[str]:
    least, most = (round(LABEL_WIDTH + scale * value) for value in (min(samples), max(samples)))
    size, baseline = f'width="{scale * samples.median:.0f}" height="{BAR_HEIGHT}"', top + 13
    yield f'<text x="{LABEL_WIDTH - 8}" y="{baseline}" text-anchor="end">{escape(name)}</text>'
    yield f'<rect x="{LABEL_WIDTH}" y="{top}" {size} rx="2" fill="{COLOURS.get(name, PEER_COLOUR)}"/>'
    yield f'<path d="M{least} {top + BAR_HEIGHT / 2}H{most}" stroke="black" stroke-width="2"/>'
    yield f'<text x="{most + 6}" y="{baseline}">{figure(samples.median)} s</text>'
