"""The tables of a run, and the checks that the engines did the same work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.peers.contenders import Contender
from benchmarks.tables import table
from benchmarks.timing import Samples, figure
from onelook.measure.gate import largest_error


@dataclass(frozen=True)
class Contest:
    """One table. Each of our engines is compared with each peer, unless `paired` matches them up in order."""

    title: str
    workloads: Sequence[str]
    peers: Sequence[Contender]
    ours: Sequence[Contender]
    paired: bool = False
    fits_in_memory: bool = False
    """Whether the engines can stay loaded side by side, which saves starting each for every turn."""

    @property
    def contenders(self) -> list[Contender]:
        return [*self.peers, *self.ours]

    @property
    def pairs(self) -> list[tuple[Contender, Contender]]:
        if self.paired and self.peers:
            return list(zip(self.ours, self.peers, strict=True))
        return [(ours, peer) for ours in self.ours for peer in self.peers]


def seconds(contender: Contender, workload: str) -> Samples:
    return Samples(turn.seconds[workload] for turn in contender.turns)


def speed_up(ours: Contender, peer: Contender, workload: str) -> Samples:
    """Each ratio is taken within one round, since the machine's speed may drift between rounds."""
    return Samples(theirs / mine for mine, theirs in zip(seconds(ours, workload), seconds(peer, workload), strict=True))


def contest_table(contest: Contest) -> str:
    peaks = [[turn.peak_bytes / 1e9 for turn in x.turns if turn.peak_bytes] for x in contest.contenders]
    rows = [
        [contender.name, *(seconds(contender, name) for name in contest.workloads), figure(max(peak)) if peak else ""]
        for contender, peak in zip(contest.contenders, peaks, strict=True)
    ]
    for ours, peer in contest.pairs:
        ratios = (speed_up(ours, peer, name).shown_as("**{}×**") for name in contest.workloads)
        rows.append([f"**{ours.name} against {peer.name}**", *ratios, ""])
    head = [f"Seconds, {contest.title}", *(f"`{name}`" for name in contest.workloads), "Peak GB"]
    columns = len(head) if all(peaks) else len(head) - 1
    return table(head[:columns], (row[:columns] for row in rows))


def first_answer_table(model: str, ours: Sequence[Contender]) -> str:
    head = f"Seconds, {model}", "From the start of `onelook decide` to its answer to `text`"
    return table(head, ([contender.name, contender.first_answers] for contender in ours))


def unequal_prompts(contest: Contest) -> Iterator[str]:
    for ours, peer in contest.pairs:
        for name, theirs in peer.turns[0].prompt_tokens.items():
            if theirs != (mine := ours.turns[0].prompt_tokens[name]):
                yield f"{name} has {mine} tokens in {ours.name} and {theirs} in {peer.name}"


def largest_difference(ours: Contender, peer: Contender, workloads: Sequence[str]) -> float:
    """Between the two engines' probabilities."""
    return max(largest_error(*(x.turns[0].probabilities[name] for x in (ours, peer))) for name in workloads)
