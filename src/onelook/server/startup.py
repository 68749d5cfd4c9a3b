"""What a lone server and a replica both set up."""

import gc
import logging


def start_log() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    for name, level in (("onelook", logging.INFO), ("uvicorn", logging.WARNING), ("python_multipart", logging.ERROR)):
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False


def settle() -> None:
    """Call it once the model has loaded. A full collection of PyTorch's objects would stall every request."""
    gc.collect()
    gc.freeze()
