"""The JUnit report, for CI systems. Only a pass is a test case with no failure, error or skip."""

from xml.etree import ElementTree

from trainconform.report import detail
from trainconform.report.text import printable
from trainconform.result import Outcome, Report, Result


def render(report: Report) -> str:
    backend = report.backend
    # A CI system merges test cases of one name, and a store's verdicts are not the disk's.
    label = f"{backend.name}-{backend.store}" if backend.store else backend.name
    tags = [_tag(result, report.require_all) for result in report.results]
    root = ElementTree.Element("testsuites")
    suite = _add(
        root,
        "testsuite",
        name=f"trainconform {label}",
        tests=len(tags),
        failures=tags.count("failure"),
        errors=tags.count("error"),
        skipped=tags.count("skipped"),
        time=report.seconds,
    )
    properties = _add(suite, "properties")
    for name in ("name", "version", "device", *(["store"] if backend.store else [])):
        _add(properties, "property", name=f"backend.{name}", value=getattr(backend, name))
    for result, tag in zip(report.results, tags, strict=True):
        case = _add(
            suite,
            "testcase",
            classname=f"{label}.{result.area}",
            name=result.clause,
            time=result.seconds,
        )
        if tag is not None:
            why = result.reason if result.outcome == Outcome.KNOWN else result.message
            kind = detail.label(result)
            if tag == "failure" and not result.is_unexpected:
                kind, why = "incomplete", "; ".join(result.incomplete)
            message = "; ".join([f"{kind}: {why}", *detail.qualifiers(result)])
            _add(case, tag, type=kind, message=message).text = printable(detail.as_text(result))
        elif remarks := detail.remarks(result):
            _add(case, "system-out").text = printable("\n".join(remarks))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _tag(result: Result, require_all: bool) -> str | None:
    if result.stale or result.outcome == Outcome.VIOLATION:
        return "failure"
    if result.is_unexpected:
        return "error"
    if result.fails(require_all):
        return "failure"
    return None if result.outcome == Outcome.PASS else "skipped"


def _add(parent: ElementTree.Element, tag: str, /, **attributes: object) -> ElementTree.Element:
    return ElementTree.SubElement(
        parent, tag, {name: printable(str(value)) for name, value in attributes.items()}
    )
