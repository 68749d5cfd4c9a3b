"""Every error that onelook raises on purpose. Each message names the cause and can be shown to a user as it is."""

Location = tuple[str | int, ...]


class OnelookError(Exception):
    """The base of all of onelook's errors."""


class RequestError(OnelookError, ValueError):
    """The request is invalid or over a limit. `loc` is the path to the field at fault, such as `("questions", "q")`."""

    def __init__(self, message: str, loc: Location = ()) -> None:
        super().__init__(message, loc)
        self.message = message
        self.loc = loc

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.loc))}: {self.message}" if self.loc else self.message


class CheckpointError(OnelookError):
    """A model or adapter is missing, broken, or asks for maths that onelook lacks."""


class SetupError(OnelookError):
    """An option cannot work, or this machine lacks what it needs."""


class OverloadedError(OnelookError):
    """The queue is full. There may be room in `retry_after` seconds."""

    def __init__(self, retry_after: float) -> None:
        super().__init__(retry_after)
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"too many requests are waiting; try again in {self.retry_after:.0f} s"


class ModelError(OnelookError):
    """The model failed on a valid request, for example by running out of memory."""
