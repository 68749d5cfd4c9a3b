"""Libraries that only some commands need, each of which comes with an extra."""

from importlib import import_module

from onelook.protocol.errors import SetupError


def import_extra(module: str, extra: str, feature: str) -> None:
    """Called before the work, so that a missing library is not found only after hours."""
    try:
        import_module(module)
    except ImportError:
        library = module.partition(".")[0]
        raise SetupError(f'{feature} needs {library}: in your clone of onelook, pip install ".[{extra}]"') from None
