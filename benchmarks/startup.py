"""The wall time of whole `onelook` processes. An untimed first run compiles the kernels and fills the page cache."""

import subprocess
import sys
from functools import partial

from benchmarks.arguments import parser_for, positive
from benchmarks.servers import ONELOOK
from benchmarks.tables import print_table
from benchmarks.timing import Samples, timed


def command_seconds(*arguments: object, given: bytes = b"") -> float:
    """From the start of `onelook ARGUMENTS` to its end, with `given` on its standard input."""
    words = [str(word) for word in arguments]
    seconds, finished = timed(subprocess.run, [*ONELOOK, *words], input=given, capture_output=True)
    if finished.returncode:
        sys.exit(f"{finished.stderr.decode()}onelook {' '.join(words)} ended with status {finished.returncode}")
    return seconds


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--runs", type=positive, default=5)
    args = parser.parse_args()

    def row(command: str) -> tuple[str, Samples]:
        run = partial(command_seconds, command)
        run()
        return f"`onelook {command}`", Samples(run() for _ in range(args.runs))

    print_table(["Command", "Seconds"], map(row, ["--help", "demo"]))


if __name__ == "__main__":
    main()
