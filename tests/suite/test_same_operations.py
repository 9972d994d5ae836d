"""When crash.kill-during-save leaves out the kills with TMPDIR on another filesystem."""

from types import SimpleNamespace

import pytest

from trainconform.clauses.crash.saves import have_same_operations
from trainconform.faults.history import Kind, Operation


def save(temporary, *more, writes=1, partial=""):
    operations = [Operation(Kind.CREATE, temporary), *[Operation(Kind.WRITE, temporary)] * writes]
    return SimpleNamespace(
        operations=[*operations, Operation(Kind.RENAME, "last", temporary), *more], partial=partial
    )


def test_random_names_and_the_number_of_writes_do_not_count():
    assert have_same_operations(save("tmp-a"), save("tmp-b", writes=3))


@pytest.mark.parametrize(
    "other",
    [
        save("tmp-b", Operation(Kind.WRITE, "last")),
        save("tmp-b", Operation(Kind.WRITE, "tmp-b", error="EXDEV")),
        save("tmp-b", partial="native code was not seen"),
        save("/tmp/b"),
        save("$TMPDIR/b"),
    ],
)
def test_any_other_difference_does(other):
    assert not have_same_operations(save("tmp-a"), other)
    assert not have_same_operations(other, save("tmp-a"))
