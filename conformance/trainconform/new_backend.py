"""`trainconform new-backend`: writes a small package with an adapter, for its author to change."""

import re
import shutil
from pathlib import Path
from string import Template

from trainconform.adapters import available_backends
from trainconform.errors import UsageError

_TEMPLATES = Path(__file__).with_name("template")
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "adapter.py": "$package/__init__.py",
    "known.toml": "$package/known.toml",
    "test_conformance.py": "tests/test_conformance.py",
}


def write_package(given_name: str) -> list[str]:
    """Make the package's folder in the current one, and return what to do next."""
    name = given_name.lower()
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > 60:
        raise UsageError(
            f"a backend's name is letters and digits, perhaps joined by - or _; found {given_name!r}"
        )
    if name in available_backends():
        raise UsageError(
            f"there is a backend named {name!r} already; "
            f"try it with `trainconform run {name}`, or choose another name"
        )
    words = re.split("[-_]", name)
    folder = Path("-".join(["trainconform", *words]))
    names = {
        "name": name,
        "project": folder.name,
        "package": "_".join(["trainconform", *words]),
        "backend": "".join(word.capitalize() for word in words) + "Backend",
    }
    try:
        folder.mkdir()
    except FileExistsError:
        raise UsageError(f"{folder} exists already, and was left as it is") from None
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from None
    try:
        for template, target in _FILES.items():
            path = folder / Template(target).substitute(names)
            path.parent.mkdir(exist_ok=True)
            path.write_text(
                Template((_TEMPLATES / f"{template}.in").read_text("utf-8")).substitute(names), "utf-8"
            )
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return [
        f"Wrote {folder}. Its adapter drives trainref, so it runs as it is:",
        f"  pip install -e ./{folder}",
        f"  trainconform run {name} --select trainer --select snapshot",
        f"Then put your framework in trainref's place, in {folder / names['package'] / '__init__.py'}.",
    ]
