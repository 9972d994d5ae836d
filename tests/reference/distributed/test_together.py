import pytest

from reference.distributed import together
from reference.distributed.launching import launch

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize(
    ("ranks", "device"),
    [
        (2, "cpu"),
        (3, "cpu"),
        pytest.param(2, "one-stand-in", marks=pytest.mark.cupy),
        pytest.param(3, "a-stand-in-each", marks=pytest.mark.cupy),
        pytest.param(2, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_every_check_passes_on_all_ranks(tmp_path, ranks, device):
    done = launch(ranks, together.__file__, tmp_path, device)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.split() == [check.__name__ for check in together.CHECKS]
