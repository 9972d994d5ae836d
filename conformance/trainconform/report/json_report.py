"""Writes and reads the JSON report. Within a format fields are only added, so unknown ones are ignored."""

import json
import platform
from collections import Counter
from dataclasses import asdict, fields
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import msgspec

from trainconform.errors import UsageError
from trainconform.harness.loading import Graded
from trainconform.inputs import MIB, read_limited
from trainconform.result import Report

FORMAT = 1
SIZE_LIMIT = 16 * MIB


class _Header(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


def render(report: Report) -> str:
    backend = {each.name: getattr(report.backend, each.name) for each in fields(Graded)}
    if not report.backend.store:
        del backend["store"]
    document = {
        "format": FORMAT,
        "backend": backend,
        "suite": {
            "version": version("trainconform"),
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
        },
        "seconds": report.seconds,
        "results": [asdict(result) for result in report.results],
    }
    if report.selection:
        document["selection"] = asdict(report.selection)
    if report.bench:
        document["bench"] = asdict(report.bench)
    return json.dumps(document, indent=2) + "\n"


def read_report(path: Path) -> Report:
    data = read_limited(path, SIZE_LIMIT, "the report")
    refusal = f"{path} is not a trainconform report"
    try:
        # msgspec's own parser refuses the lone surrogates that stand for a file name's undecodable bytes.
        document = json.loads(data)
        if (found := msgspec.convert(document, _Header).format) > FORMAT:
            raise UsageError(
                f"{path} has format {found}, and this trainconform reads up to {FORMAT}; upgrade it"
            )
        report = msgspec.convert(document, Report)
    except msgspec.ValidationError as error:
        raise UsageError(f"{refusal}: {error}") from None
    except ValueError as error:
        raise UsageError(f"{refusal}: it is not valid JSON ({error})") from None
    except RecursionError:
        raise UsageError(f"{refusal}: it is nested too deeply") from None
    for clause, count in Counter(result.clause for result in report.results).items():
        if count > 1:
            raise UsageError(f"{refusal}: it has two results for {clause}")
    return report
