"""Finds out why vLLM did not start.

vLLM's core and its workers are processes of their own, which only log the cause of their failure. The exception that
reaches raylrl says no more than that they failed.
"""

import json
import os
import re
import tempfile
from pathlib import Path

RECORD_SEPARATOR = "\x1e"  # It begins each record in the file, since a record with a traceback has many lines.
# The line of a traceback that names the exception, such as "torch.OutOfMemoryError: CUDA out of memory".
EXCEPTION_LINE = re.compile(r"^[A-Za-z_][\w.]*(Error|Exception)\b.*", re.MULTILINE)


class ErrorLog:
    """A temporary file to which all of vLLM's processes write their errors, as well as to Ray's logs.

    Create this object before vLLM is imported, since vLLM reads its logging settings on import.
    """

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="raylrl-vllm-")
        self._file = Path(self._folder.name, "errors.log")
        self._file.touch()
        file_handler = {
            "class": "logging.FileHandler",
            "filename": str(self._file),
            "level": "ERROR",
            "formatter": "bare",
        }
        # Ray copies an actor's standard output into its logs.
        ray_handler = {"class": "logging.StreamHandler", "stream": "ext://sys.stdout", "formatter": "dated"}
        level = os.environ.get("VLLM_LOGGING_LEVEL", "INFO").upper()
        logging_config = {
            "version": 1,
            "disable_existing_loggers": False,
            "formatters": {
                "bare": {"format": f"{RECORD_SEPARATOR}%(message)s"},
                "dated": {"format": "%(processName)s %(levelname)s %(asctime)s %(name)s: %(message)s"},
            },
            "handlers": {"file": file_handler, "ray": ray_handler},
            "loggers": {"vllm": {"handlers": ["file", "ray"], "level": level, "propagate": False}},
        }
        config_file = Path(self._folder.name, "logging.json")
        config_file.write_text(json.dumps(logging_config))
        os.environ.setdefault("VLLM_LOGGING_CONFIG_PATH", str(config_file))

    def startup_error(self) -> str | None:
        """Returns the exception of the first process that failed to start, or None if none is logged.

        Any later failures are only consequences of the first.
        """
        for record in self._file.read_text(errors="replace").split(RECORD_SEPARATOR):
            heading = record.partition("\n")[0]
            if "failed to start" not in heading:
                continue
            exception_lines = list(EXCEPTION_LINE.finditer(record))
            if exception_lines:  # In a chain of exceptions, the last is the one that ended the process.
                return record[exception_lines[-1].start() :].strip()
        return None
