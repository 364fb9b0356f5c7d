"""Why vLLM did not start. Its core and its workers are processes of their own, which only log the cause."""

import json
import os
import re
import tempfile
from pathlib import Path

SEPARATOR = "\x1e"
EXCEPTION = re.compile(r"^[A-Za-z_][\w.]*(Error|Exception)\b.*", re.MULTILINE)


class ErrorLog:
    """Make it before vLLM is imported. Its processes then write their errors here too, beside Ray's logs."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="raylrl-vllm-")
        self._file, config = Path(self._folder.name, "errors.log"), Path(self._folder.name, "logging.json")
        self._file.touch()
        to_file = {"class": "logging.FileHandler", "filename": str(self._file), "level": "ERROR", "formatter": "bare"}
        to_ray = {"class": "logging.StreamHandler", "stream": "ext://sys.stdout", "formatter": "dated"}
        level = os.environ.get("VLLM_LOGGING_LEVEL", "INFO").upper()
        settings = {
            "version": 1,
            "disable_existing_loggers": False,
            "formatters": {
                "bare": {"format": f"{SEPARATOR}%(message)s"},
                "dated": {"format": "%(processName)s %(levelname)s %(asctime)s %(name)s: %(message)s"},
            },
            "handlers": {"file": to_file, "ray": to_ray},
            "loggers": {"vllm": {"handlers": ["file", "ray"], "level": level, "propagate": False}},
        }
        config.write_text(json.dumps(settings))
        os.environ.setdefault("VLLM_LOGGING_CONFIG_PATH", str(config))

    def cause(self) -> str | None:
        """The exception of the first process that failed to start. The others fail only because it did."""
        for record in self._file.read_text(errors="replace").split(SEPARATOR):
            if "failed to start" in record.partition("\n")[0] and (found := list(EXCEPTION.finditer(record))):
                return record[found[-1].start() :].strip()
        return None
