"""Keeps compiled kernels on disk.

Numba's own cache watches only the file that a kernel is in, cannot be read from a read-only folder, and raises on a
damaged entry. Here a kernel is one file, named after all that went into it. The cache is only a saving: a file that
is missing, damaged or unwritable costs a compilation and nothing else.
"""

import contextlib
import hashlib
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from numba.misc.appdirs import user_cache_dir

_PACKAGE = Path(__file__).parent
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_PACKAGE.glob("*.py")))).hexdigest()
"""Kernels are made only of this folder's code. A constant from elsewhere has to reach them as an argument."""
_CHECKSUM_BYTES = 32


def _folders() -> list[Path]:
    """Kernels are read from any of these, and written to the first that allows it."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "onelook")]
    user = Path(user_cache_dir("onelook", appauthor=False), "kernels")
    return [_PACKAGE / "__pycache__", *[user] * user.is_absolute()]  # Without a home, `~` is left unexpanded.


class KernelCache(NullCache):  # type: ignore[misc]
    """Stands in for the cache of one Numba dispatcher."""

    def __init__(self, name: str) -> None:
        self.name = name

    def load_overload(self, signature: Any, context: Any) -> Any:
        for path in self._paths(signature, context):
            with contextlib.suppress(OSError):
                stored = path.read_bytes()
                checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
                if checksum == hashlib.sha256(content).digest():
                    context.refresh()
                    return CompileResult._rebuild(context, *pickle.loads(content))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        content = dumps(compiled._reduce())
        for path in self._paths(signature, compiled.target_context):
            partial = path.with_suffix(f".{uuid.uuid4().hex}")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(hashlib.sha256(content).digest() + content)
                partial.replace(path)
            except OSError:
                with contextlib.suppress(OSError):
                    partial.unlink()
            else:
                return

    def _paths(self, signature: Any, context: Any) -> list[Path]:
        compiler = sys.version, numba.__version__, llvmlite.__version__, context.codegen().magic_tuple()
        key = hashlib.sha256(repr((_SOURCES, compiler, signature)).encode()).hexdigest()[:32]
        return [folder / f"{self.name}-{key}.kernel" for folder in _folders()]
