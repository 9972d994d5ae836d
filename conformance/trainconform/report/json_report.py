"""The JSON report. Within a format, fields are only ever added."""

import json
import platform
from dataclasses import asdict, fields
from importlib.metadata import version

from trainconform.harness.loading import Graded
from trainconform.result import Report

FORMAT = 1


def render(report: Report) -> str:
    document = {
        "format": FORMAT,
        "backend": {each.name: getattr(report.backend, each.name) for each in fields(Graded)},
        "suite": {
            "version": version("trainconform"),
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
        },
        "seconds": report.seconds,
        "results": [asdict(result) for result in report.results],
    }
    return json.dumps(document, indent=2) + "\n"
