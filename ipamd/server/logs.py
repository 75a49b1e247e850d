"""Where the log goes, and the form of its lines: one line each, as text or JSON."""

import json
import logging
import sys
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from ipamd.config import Settings

log = logging.getLogger(__name__)

_FILE_BYTES = 10 << 20
_OLD_FILES = 5


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if getattr(record, "always_json", False):
            return _Json().format(record)
        message = record.getMessage()
        if not message.isprintable():  # text from outside must not forge a line or drive a terminal
            message = message.encode("unicode_escape").decode()
        trace = "\n" + self.formatException(record.exc_info) if record.exc_info else ""
        return f"{_time(record)} {record.levelname} {message}{trace}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname, "message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def start(settings: Settings) -> None:
    """The log always goes to a stream, which `kubectl logs` shows. It may also go to a file."""
    target = settings.log_file.lower()
    handlers: list[logging.Handler] = [
        logging.StreamHandler(sys.stdout if target == "stdout" else sys.stderr)
    ]
    path, failure = Path(settings.log_file), None
    # The default is in a folder that the chart mounts. EKS's node monitoring agent reads it.
    if path.is_absolute() and ("log_file" in settings.model_fields_set or path.parent.is_dir()):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            handlers.append(RotatingFileHandler(path, "a", _FILE_BYTES, _OLD_FILES, "utf-8"))
        except OSError as error:
            failure = error.strerror
    for handler in handlers:
        handler.setFormatter(_Json() if settings.log_format == "json" else _Text())
    # The libraries stay at WARNING: below that, botocore logs credentials.
    logging.basicConfig(level=logging.WARNING, handlers=handlers, force=True)
    logging.getLogger("ipamd").setLevel(settings.log_level)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.raiseExceptions = False  # a full disk must not fail an ADD
    if failure:
        log.warning(
            "the log is not written to %s (%s); make that folder writable and restart ipamd, or "
            "set AWS_VPC_K8S_CNI_LOG_FILE to stderr",
            *(path, failure),
        )


def to_file_only(message: str) -> None:
    """For a fatal error that has already been printed to stderr."""
    for handler in logging.root.handlers:
        if isinstance(handler, RotatingFileHandler):
            handler.handle(log.makeRecord(log.name, logging.ERROR, "", 0, message, (), None))
