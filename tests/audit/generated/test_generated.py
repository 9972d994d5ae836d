"""GENERATED_SCRIPTS=1000 audits that many scripts. `python -m audit.generated --help` looks into one."""

import os
from dataclasses import asdict

import pytest

from audit.generated.checking import by_real_kills, by_the_audit, has_other_filesystem, mismatches
from audit.generated.oracle import PASS, VIOLATION, traits_of, verdicts_of
from audit.generated.recipes import DEFAULT_COUNT, EXTRAS, FEATURES, covering_seeds, recipe_of
from audit.generated.scripts import script_of
from verdicts import needs_strace, skip_without_rwf_dsync

SEEDS = covering_seeds(int(os.environ.get("GENERATED_SCRIPTS", DEFAULT_COUNT)), traits_of)


def assert_right(seed, found):
    wrong = mismatches(recipe := recipe_of(seed), found)
    assert not wrong, "\n".join([f"seed {seed}", *wrong, script_of(recipe)])


@needs_strace
# In 138 only a needless fsync can be failed. 784 deletes first, but only what it has saved since its start.
# So does 218, with a failed `syncfs` that should also have written the deletion.
@pytest.mark.parametrize("seed", dict.fromkeys([*SEEDS, 138, 218, 784]))
def test_the_audit_gives_the_verdicts_known_by_construction(tmp_path, seed):
    skip_without_rwf_dsync(script_of(recipe_of(seed)))
    found = by_the_audit(recipe_of(seed), tmp_path)
    assert found.keys() == verdicts_of(recipe_of(seed)).keys()
    assert_right(seed, found)


@needs_strace
@pytest.mark.parametrize("seed", sorted({17, 103, 155, *SEEDS[: max(10, len(SEEDS) // 5)]}))
def test_they_are_the_same_in_a_private_copy_with_no_result_named(tmp_path, seed):
    """Seed 17 first deletes the last save's marker. 103 and 155 forget their step, in two formats."""
    skip_without_rwf_dsync(script_of(recipe := recipe_of(seed)))
    found = by_the_audit(recipe, tmp_path, *["--saves", "3"] * (seed % 2), has_flags=False)
    if recipe.home != "out":
        del found["synced"], found["power-cut"]  # its home is then the output folder, which needs no sync
    assert_right(seed, found)


@pytest.mark.parametrize("seed", SEEDS[: max(8, len(SEEDS) // 10)])
def test_real_kills_confirm_the_oracle(tmp_path, seed):
    skip_without_rwf_dsync(script_of(recipe_of(seed)))
    if not has_other_filesystem(tmp_path):
        pytest.skip("needs /dev/shm on a filesystem of its own")
    assert_right(seed, by_real_kills(recipe_of(seed), tmp_path))


def test_the_default_scripts_have_every_feature_and_every_verdict():
    recipes = [recipe_of(seed) for seed in covering_seeds(DEFAULT_COUNT, traits_of)]
    for feature, values in (FEATURES | EXTRAS).items():
        assert {asdict(recipe)[feature] for recipe in recipes} == set(values)
    for clause in verdicts_of(recipes[0]).keys() - {"repeatable"}:
        assert {verdicts_of(recipe)[clause] for recipe in recipes} >= {PASS, VIOLATION}
