"""Answers in format 1, as release 0.1.0 wrote them.

Their `x_origin` is three hashes: of the whole input, of the model's fingerprint, and of the line's images. Only
`x_index` says which request an answer belongs to, so the input must still begin with the lines that it had then.
"""

import hashlib
import re
from functools import cached_property

from onelook.batches.items import RequestSource, image_bytes, short_hash
from onelook.batches.request_file import RequestFile
from onelook.protocol.errors import RequestError

ORIGIN = re.compile(r"([0-9a-f]{12})\.([0-9a-f]{12})\.([0-9a-f]{12})")
_DIGITS = 12


def model_hash(fingerprint: str) -> str:
    return short_hash([fingerprint.encode()])[:_DIGITS]


class Format1Keys:
    """Finds today's key for each answer in format 1."""

    def __init__(self, source: RequestSource | None) -> None:
        self._file = source if isinstance(source, RequestFile) else None

    def key(self, input_hash: str, images_hash: str, index: int) -> str | None:
        """None if the input is another one. An answer whose images have changed gets a key that no request has."""
        if not 0 <= index < self._lengths.get(input_hash, 0):
            return None
        key, images_now, _ = self._requests[index]
        return key if images_now == images_hash else f"{input_hash}{index}.{images_hash}"

    def unreadable(self, index: int) -> str | None:
        """Which line this is and why its request cannot be read now, if so. Its answer's key is then unknown."""
        return self._requests[index][2]

    @cached_property
    def _lengths(self) -> dict[str, int]:
        """The hash of each beginning of the input, with its number of lines, since lines may have been appended."""
        digest, lengths = hashlib.sha256(), {}
        for count, line in enumerate(self._file.lines() if self._file else (), 1):
            digest.update(line.text + b"\n")
            lengths[digest.hexdigest()[:_DIGITS]] = count
        return lengths

    @cached_property
    def _requests(self) -> list[tuple[str, str | None, str | None]]:
        """For each line, its key, and either the hash of its images or why it cannot be read."""
        return [
            (item.key, None, f"{item.place} of {item.path} cannot be read ({request})")
            if isinstance(request, RequestError)
            else (item.key, short_hash(image_bytes(request))[:_DIGITS], None)
            for item, request in self._file or ()
        ]
