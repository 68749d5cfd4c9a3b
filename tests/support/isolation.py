"""Running a script where Ray can reach nothing: namespaces with loopback alone, and a scratch home."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import onelook

# The process namespace ends whatever the script leaves running.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_PREFIX = [*_UNSHARE, "sh", "-c", 'ip link set lo up && "$@"', "sh"]


def can_isolate():
    tools = all(map(shutil.which, ("unshare", "ip", "strace")))
    return tools and subprocess.run([*_PREFIX, "strace", "true"], capture_output=True).returncode == 0


def run_isolated(script, *arguments, folder, **options):
    """Ray's sockets go in `folder`, so its path must be short. The environment has no proxy and no cluster."""
    (home := Path(folder) / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray would ask which cloud it is on
    kept = {name: value for name, value in os.environ.items() if name == "PATH" or name.startswith(("OMP_", "NUMBA_"))}
    sources = [Path(__file__).parent.parent, Path(onelook.__file__).parent.parent]  # the copy that is under test
    own = {"HOME": str(home), "TMPDIR": str(folder), "PYTHONPATH": os.pathsep.join(map(str, sources))}
    command = [*_PREFIX, sys.executable, str(script), *map(str, arguments)]
    return subprocess.run(command, env=kept | own | {"RAY_USAGE_STATS_ENABLED": "0"}, cwd=folder, text=True, **options)


def require_isolation():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this starts Ray, and only in a network namespace that has loopback alone")
