"""Amounts of memory on the command line."""

import typer


def parse_size(text: str) -> int:
    """Bytes in a size such as `512MiB` or `1.5GB`. A bare number other than 0 could mean bytes or megabytes."""
    from pydantic import ByteSize, TypeAdapter

    if text.strip() == "0":
        return 0
    try:
        if not text.strip().lower().endswith(("b", "k", "m", "g")):
            raise ValueError(text)
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a size with a unit, such as 512MiB or 2GB") from None
