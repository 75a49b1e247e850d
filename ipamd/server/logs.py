"""Where the log goes, and the form of its lines: one line each, as text or JSON."""

import json
import logging
import sys
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from ipamd.config import Settings
from ipamd.errors import SettingsError

_FILE_BYTES = 10 << 20
_OLD_FILES = 5


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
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
    handler = _handler(settings.log_file)
    handler.setFormatter(_Json() if settings.log_format == "json" else _Text())
    # The libraries stay at WARNING: below that, botocore logs credentials.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("ipamd").setLevel(settings.log_level)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.raiseExceptions = False  # a full disk must not fail an ADD


def to_file_only(log: logging.Logger, message: str) -> None:
    """For a fatal error that has already been printed to stderr."""
    if any(isinstance(handler, RotatingFileHandler) for handler in logging.root.handlers):
        log.error("%s", message)


def _handler(target: str) -> logging.Handler:
    if target.lower() in ("stderr", "stdout"):
        return logging.StreamHandler(getattr(sys, target.lower()))
    try:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        return RotatingFileHandler(target, "a", _FILE_BYTES, _OLD_FILES, "utf-8")
    except OSError as error:
        raise SettingsError(
            f"AWS_VPC_K8S_CNI_LOG_FILE is {target!r}, which cannot be written ({error.strerror})",
            "it must be stderr, stdout, or a file in a writable folder",
        ) from None
