import pytest

from verdicts import judge_all

pytestmark = pytest.mark.accelerate


def test_without_the_seedable_sampler_the_order_is_lost():
    results = judge_all("accelerate_backend.variants:PlainSampler", "resume.epoch-order", "resume.data-order")
    for result in results:
        assert result.outcome == "violation", result.message
        assert "samples" in result.message


def test_a_restart_that_numbers_its_saves_from_zero_dies_at_the_first():
    (result,) = judge_all("accelerate_backend.variants:NumbersFromZero", "snapshot.holds-its-step")
    assert result.outcome == "violation", result.message
    assert "already exists" in result.message
