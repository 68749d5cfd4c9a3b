"""The server's log on stderr, as lines of text or of JSON."""

import json
import logging
from datetime import UTC, datetime

from onelook.server.settings import ServerSettings


def start_log(settings: ServerSettings) -> None:
    handler, level = logging.StreamHandler(), logging.getLevelNamesMapping()[settings.log_level.upper()]
    if settings.log_format == "json":
        handler.setFormatter(_JsonLines())
        logging.captureWarnings(True)
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    libraries = dict.fromkeys(("uvicorn", "asyncio", "py.warnings"), max(level, logging.WARNING))
    # The multipart parser's warnings quote the request's bytes, so they are left out at every level.
    for name, threshold in {"onelook": level, **libraries, "python_multipart": logging.ERROR}.items():
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(threshold)
        logger.propagate = False


class _JsonLines(logging.Formatter):
    """One object a line. What a record carries as `extra={"fields": …}` becomes keys of its own."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {
            "time": time,
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": super().format(record),
        }
        return json.dumps(entry | getattr(record, "fields", {}))
