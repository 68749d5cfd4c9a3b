"""One safetensors file: a checked header, and views into a memory map.

The safetensors library is not used to read: it lets duplicate keys through, and cannot give back a tensor's pages.
"""

import hashlib
import math
import mmap
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onelook.checkpoint.files import MAX_TEXT_BYTES, parse_json, refuse_lfs_pointer
from onelook.protocol.errors import CheckpointError

if TYPE_CHECKING:
    import torch

FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("BF16", "F16", "U16", "I16"), 2),
    **dict.fromkeys(("F32", "U32", "I32"), 4),
    **dict.fromkeys(("F64", "U64", "I64"), 8),
}
_LENGTH_BYTES = 8
_CHUNK_BYTES = 16 << 20
_NEIGHBOURS_BYTES = 2 << 20
_MAX_DIMENSIONS = 8
GGUF = "is a GGUF conversion, which onelook does not read; use the original safetensors checkpoint"
MLX = "is an MLX conversion, whose norms are already shifted by one; use the original checkpoint"


class MappedFile:
    """Stays open from the check of its header on, so that the file that is mapped later is the one that was checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.handle = path.open("rb")
        weakref.finalize(self, self.handle.close)
        status = os.fstat(self.handle.fileno())
        self.size, self._modified, self._changed = status.st_size, status.st_mtime_ns, False

    def has_changed(self) -> bool:
        """Whether it was written to since it was opened. Deleting or replacing it leaves the open file as it was."""
        try:
            status = os.fstat(self.handle.fileno())
            self._changed |= (status.st_size, status.st_mtime_ns) != (self.size, self._modified)
        except OSError:  # a network file system reports a replaced file as a stale handle
            self._changed = True
        return self._changed

    @cached_property
    def map(self) -> mmap.mmap:
        # Copy on write, because torch has no read-only tensors: a stray write must not reach the file.
        try:
            return mmap.mmap(self.handle.fileno(), self.size, access=mmap.ACCESS_COPY)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{self.path} cannot be mapped into memory: {error}") from None

    def release(self, start: int, end: int) -> None:
        """Give back these bytes' pages, and their neighbours, which the system maps along with a touched page."""
        start, end = max(0, start - start % mmap.PAGESIZE - _NEIGHBOURS_BYTES), min(end + _NEIGHBOURS_BYTES, self.size)
        if hasattr(mmap, "MADV_DONTNEED"):
            self.map.madvise(mmap.MADV_DONTNEED, start, end - start)


@dataclass(frozen=True, eq=False)
class TensorView:
    """A tensor where it lies in its file. `name` and `dtype` are spelled as they are there."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    _start: int = field(repr=False)
    file: MappedFile = field(repr=False)

    def tensor(self) -> torch.Tensor:
        """The values in their stored type. The tensor keeps the map alive; only an unaligned one is copied."""
        import torch

        raw = torch.frombuffer(self.file.map, dtype=torch.uint8, count=self.nbytes, offset=self._start)
        if self._start % _ITEM_BYTES[self.dtype]:
            raw = raw.clone()
            self.release()
        return raw.view(getattr(torch, FLOAT_TYPES[self.dtype])).view(self.shape)

    def release(self) -> None:
        """Give back the resident pages. They are read again if the tensor is used."""
        self.file.release(self._start, self._start + self.nbytes)

    def read(self, offset: int, count: int) -> bytes:
        """Some of the tensor's bytes, read without making any page resident."""
        self.file.handle.seek(self._start + offset)
        return self.file.handle.read(min(count, self.nbytes - offset))

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self._chunks():
            digest.update(chunk)
        return digest.hexdigest()

    def is_copy_of(self, original: TensorView) -> bool:
        """Whether it holds the same values, which may have been converted to another float type."""
        if self.shape != original.shape or not {self.dtype, original.dtype} <= FLOAT_TYPES.keys():
            return False
        if self.dtype == original.dtype:
            return all(bytes(a) == bytes(b) for a, b in zip(self._chunks(), original._chunks(), strict=True))
        pieces = (view.tensor().flatten().split(_CHUNK_BYTES // 4) for view in (self, original))
        same = all(ours.equal(theirs.to(ours.dtype)) for ours, theirs in zip(*pieces, strict=True))
        self.release()
        original.release()
        return same

    def _chunks(self) -> Iterator[memoryview]:
        """Yield the tensor's bytes, keeping only one chunk in memory at a time."""
        for start in range(self._start, self._start + self.nbytes, _CHUNK_BYTES):
            end = min(start + _CHUNK_BYTES, self._start + self.nbytes)
            yield memoryview(self.file.map)[start:end]
            self.file.release(start, end)


def read_tensor_file(path: Path) -> dict[str, TensorView]:
    """Check the header against the file, reading no tensor."""
    file = MappedFile(path)
    header = _read_header(file)
    data_start = file.handle.tell()
    metadata = header.pop("__metadata__", None)
    if isinstance(metadata, dict) and metadata.get("format") == "mlx":
        raise CheckpointError(f"{path} {MLX}")
    views = {name: _view(file, data_start, name, entry) for name, entry in header.items()}
    _check_layout(file, data_start, list(views.values()))
    return views


def _read_header(file: MappedFile) -> dict[str, Any]:
    start = file.handle.read(64)
    refuse_lfs_pointer(file.path, start)
    if start.startswith(b"GGUF"):
        raise CheckpointError(f"{file.path} {GGUF}")
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > MAX_TEXT_BYTES:
        raise CheckpointError(f"{file.path} is not a safetensors file: its header would take {length:,} bytes")
    if _LENGTH_BYTES + length > file.size:
        raise CheckpointError(f"{file.path} is truncated: it ends inside its header; download it again")
    file.handle.seek(_LENGTH_BYTES)
    return parse_json(file.handle.read(length), f"the header of {file.path}")


def _view(file: MappedFile, data_start: int, name: str, entry: object) -> TensorView:
    where = f"{file.path}: tensor {name!r}"
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if len(shape) <= _MAX_DIMENSIONS:
            pass
        case _:
            raise CheckpointError(f"{where} needs a dtype, a shape and two data_offsets")
    if dtype not in _ITEM_BYTES:
        raise CheckpointError(f"{where} has the unknown dtype {dtype!r}")
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
        raise CheckpointError(f"{where} has a shape or offset that is negative or not a whole number")
    nbytes = math.prod(shape) * _ITEM_BYTES[dtype]
    if max(nbytes, begin, end) >= 2**63:
        raise CheckpointError(f"{where} has a shape or offset that overflows 64 bits")
    if end - begin != nbytes:
        raise CheckpointError(f"{where} takes {nbytes} bytes as {dtype} {shape}, but its offsets span {end - begin}")
    return TensorView(name, dtype, tuple(shape), nbytes, data_start + begin, file)


def _check_layout(file: MappedFile, data_start: int, views: list[TensorView]) -> None:
    """The format demands that the tensors fill the rest of the file exactly."""
    ordered = sorted(views, key=lambda view: (view._start, view.nbytes))
    for view in ordered:
        if view._start + view.nbytes > file.size:
            raise CheckpointError(
                f"{file.path} is truncated, or an offset is out of range: tensor {view.name!r} ends at byte "
                f"{view._start + view.nbytes:,} of {file.size:,}; download it again"
            )
    end, previous, unused = data_start, "", 0
    for view in ordered:
        if view._start < end:
            raise CheckpointError(f"{file.path}: tensors {previous!r} and {view.name!r} overlap")
        unused += view._start - end
        end, previous = view._start + view.nbytes, view.name
    if unused := unused + file.size - end:
        raise CheckpointError(f"{file.path} has {unused:,} bytes that belong to no tensor")
