"""The JSON report. Within a format, fields are only ever added."""

import json
import platform
from dataclasses import asdict
from importlib.metadata import version

from trainconform.report.result import Report

FORMAT = 1
_BACKEND_FIELDS = ("name", "version", "device", "packages", "options", "glue")


def render(report: Report) -> str:
    document = {
        "format": FORMAT,
        "backend": {name: getattr(report.backend, name) for name in _BACKEND_FIELDS},
        "suite": {
            "version": version("trainconform"),
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
        },
        "seconds": report.seconds,
        "results": [asdict(result) for result in report.results],
    }
    return json.dumps(document, indent=2) + "\n"
