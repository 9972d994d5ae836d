"""Each known deviation shows without the suite, by the scripts in reproductions/."""

import re
import shutil

import pytest

from frameworks.expected import EXPECTED, REPRODUCTIONS, deviations, lines_of
from trainconform.clauses import CLAUSES
from verdicts import ON_SYNCS, needs_strace

KNOWN = {backend: [entry.clause for entry in deviations(backend)] for backend in EXPECTED}
# Their cases leave threads, workers or limits behind, so each takes a process.
ONE_AT_A_TIME = ("keras", "orbax", "paddle")
SHARED_BY_CORE_CLAUSES = {
    ("keras", "crash.kill-during-save"): ("crash_in_place.py", "kill"),
    ("keras", "crash.never-zero-snapshots"): ("crash_in_place.py", "kill"),
    ("keras", "crash.write-error-keeps-previous"): ("crash_in_place.py", "full-disk"),
    ("orbax", "resume.same-snapshots"): ("snapshot_keeps_best.py",),
    # Rank 0 saves alone, with the same code. Real ranks would listen on every interface.
    ("paddle", "parallel.kill-during-save"): ("crash_kill_during_save.py",),
    ("paddle", "parallel.write-error"): ("crash_write_error_keeps_previous.py",),
}
PADDLE_AREAS = {"autotune": "loader", "parallel": "resume"}


def script_of(backend, clause):
    return SHARED_BY_CORE_CLAUSES.get((backend, clause), [re.sub("[.-]", "_", clause) + ".py"])


def stands_alone(backend, clause):
    """A core clause must have a script of its own, and any other may."""
    return (
        CLAUSES[clause].level == "core" or (REPRODUCTIONS / backend / script_of(backend, clause)[0]).exists()
    )


def known(backend, alone):
    return [clause for clause in dict.fromkeys(KNOWN[backend]) if stands_alone(backend, clause) == alone]


def cases(backends, alone):
    for backend in backends:
        for clause in known(backend, alone):
            traced = clause in ON_SYNCS or ((backend, clause) == ("keras", "crash.write-error-reported"))
            yield pytest.param(
                backend, clause, marks=[getattr(pytest.mark, backend), *[needs_strace] * traced]
            )


@pytest.mark.parametrize("backend", KNOWN)
def test_no_script_is_missing_or_spare(backend):
    scripts = {path.name for path in (REPRODUCTIONS / backend).glob("*.py")} - {"strict.py"}
    assert scripts == {script_of(backend, clause)[0] for clause in known(backend, alone=True)}


@pytest.mark.parametrize("backend", KNOWN)
def test_the_scripts_import_nothing_of_ours(backend):
    sources = [path.read_text() for path in (REPRODUCTIONS / backend).rglob("*.py")]
    assert sources
    assert not [source for source in sources if re.search(r"(import|from) train(conform|ref)", source)]


@pytest.mark.parametrize(("backend", "clause"), list(cases(KNOWN, alone=True)))
def test_a_deviation_shows_by_its_script_that_stands_alone(backend, clause, tmp_path):
    script, *arguments = script_of(backend, clause)
    alone = shutil.copy(REPRODUCTIONS / backend / script, tmp_path)
    assert lines_of(alone, *arguments)[-1] == "reproduced"


@pytest.mark.parametrize(("backend", "clause"), list(cases(ONE_AT_A_TIME, alone=False)))
def test_each_other_deviation_shows_in_a_process_of_its_own(backend, clause):
    area = clause.partition(".")[0]
    script = f"other_levels/{PADDLE_AREAS.get(area, area)}.py" if backend == "paddle" else "strict.py"
    assert lines_of(REPRODUCTIONS / backend / script, clause)[-1] == "reproduced"


@pytest.mark.parametrize(
    "backend",
    [pytest.param(name, marks=getattr(pytest.mark, name)) for name in KNOWN if name not in ONE_AT_A_TIME],
)
def test_the_other_deviations_show_in_one_process(backend):
    clauses = known(backend, alone=False)
    shown = lines_of(REPRODUCTIONS / backend / "strict.py", *clauses)
    assert {f"{clause}: reproduced" for clause in clauses} <= set(shown)
