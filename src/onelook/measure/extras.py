"""Libraries that only some measurements need."""

from importlib import import_module

from onelook.protocol.errors import SetupError


def import_extra(module: str, extra: str, feature: str) -> None:
    """Called before the work, so that a missing library is not found only after hours."""
    try:
        import_module(module)
    except ImportError:
        raise SetupError(f"{feature} needs {module.partition('.')[0]}: pip install 'onelook[{extra}]'") from None
