"""Runs an example in Bash. Its `onelook` commands run in this process, since each would take seconds to start."""

import os
import shutil
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener

import typer
from typer.testing import CliRunner

from onelook.cli.app import app

NEVER_END_OR_DOWNLOAD = ("serve", "mcp", "pull")
# An example finds only these programs, so that it cannot install or start anything. The others do nothing.
_PROGRAMS = "base64 cat cp curl cut echo grep head jq ls mkdir sed sort tail tee tr wc"
_SKIPPED = "cd docker git make pip playwright ray sudo systemctl"
_PRELUDE = f"""set -eo pipefail
for name in {_SKIPPED}; do eval "$name() {{ :; }}"; done
onelook() {{ "$EXAMPLE_PYTHON" -IS -c "$EXAMPLE_FORWARD" "$@"; }}
python() {{
    case "$*" in
        "-m onelook "*) shift 2; onelook "$@" ;;
        benchmarks/* | "-m benchmarks"* | training/* | "-m training"* | "-m pytest"* | examples/*) ;;
        *) "$EXAMPLE_PYTHON" "$@" ;;
    esac
}}
"""
_FORWARD = """import os, sys
from multiprocessing.connection import Client
given = sys.argv[1:], dict(os.environ), sys.stdin.buffer.read()
with Client(os.environ["EXAMPLE_ADDRESS"]) as test:
    test.send(given)
    status, output, errors = test.recv()
sys.stdout.buffer.write(output)
sys.stderr.write(errors)
sys.exit(status)"""


def check_flags(arguments):
    """Raises if the command or one of its flags does not exist."""
    if not arguments[0].startswith("-"):
        command = typer.main.get_command(app).commands[arguments[0]]
        command.make_parser(typer.Context(command)).parse_args(list(arguments[1:]))


def run_shell(script, programs):
    """Returns the finished process. `programs` is a folder for links to the programs that it may use."""
    for name in _PROGRAMS.split():
        if (path := shutil.which(name)) and not (programs / name).exists():
            (programs / name).symlink_to(path)
    with Listener() as listener, ThreadPoolExecutor(1) as thread:
        variables = {"EXAMPLE_PYTHON": sys.executable, "EXAMPLE_FORWARD": _FORWARD, "EXAMPLE_ADDRESS": listener.address}
        command, variables = [shutil.which("bash"), "-c", _PRELUDE + script], variables | {"PATH": str(programs)}

        def run():
            try:
                return subprocess.run(command, env=os.environ | variables, input="", capture_output=True, text=True)
            finally:
                with Client(listener.address) as own:
                    own.send(None)

        running = thread.submit(run)
        while True:
            with listener.accept() as connection:
                if (given := connection.recv()) is None:
                    return running.result()
                connection.send(_onelook(*given))


def _onelook(arguments, variables, given):
    if arguments[0] in NEVER_END_OR_DOWNLOAD or "completion" in arguments[0]:
        return 0, b"", ""
    variables = {name: value for name, value in variables.items() if name.startswith("ONELOOK_")}
    result = CliRunner().invoke(app, arguments, input=given, env=variables)
    raised = traceback.format_exception(result.exception, limit=-1) if result.exit_code else []
    return result.exit_code, result.stdout_bytes, result.stderr + "".join(raised)
