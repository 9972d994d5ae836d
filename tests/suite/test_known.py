import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainconform.errors import UsageError
from trainconform.known import Deviation, read_deviations
from verdicts import TESTS, judge_all, run_report

SAMPLE = TESTS / "suite" / "samples" / "known-1.toml"
ENTRY = '[[deviation]]\nclause = "{}"\nreason = "Why."\nversions = "{}"\n'


def known(tmp_path, clause, versions="*"):
    path = tmp_path / "known.toml"
    path.write_text(ENTRY.format(clause, versions))
    return path


def test_format_1_opens_whole():
    assert read_deviations(SAMPLE) == [
        Deviation(
            "state.round-trip",
            "Weights are stored in half precision.",
            ">=1.0,<2",
            link="https://example.org/issues/7",
        ),
        Deviation("state.buffers", "Only with the old storage library.", "<0.3", package="storage"),
    ]


def test_format_2_opens_whole():
    first, second, third = read_deviations(SAMPLE.with_name("known-2.toml"))
    assert first == Deviation(
        "snapshot.keeps-newest",
        "A limit of 1 means no limit.",
        ">=1.0,<2",
        link="https://example.org/issues/8",
        cure="keep=2",
        disclaimed=True,
        scenario=("6 steps, a save every 2, keep 1",),
        finding=("snapshots left: expected [6]; actual: [2, 4, 6]",),
    )
    assert (second.scenario, second.finding) == (("eager mode; *", "graph mode; *"), ())
    assert (third.package, third.finding) == ("storage", ("*it raised OSError*", "*it hung for * s"))


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("clause", "Clause").replace("state.buffers", "State.Buffers").encode(),
    ],
)
def test_ordinary_files_just_work(resave, tmp_path):
    (tmp_path / "known.toml").write_bytes(resave(SAMPLE.read_text()))
    assert read_deviations(tmp_path / "known.toml") == read_deviations(SAMPLE)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("clause = ", "not valid TOML"),
        ("format = 3\nnew_key = 1", "its format is 3, and this trainconform reads up to 2"),
        ("format = 2\n" + ENTRY.format("state.buffers", "*"), "`scenario` is missing"),
        (
            "format = 2\n" + ENTRY.format("state.buffers", "*") + "scenario = []",
            "length >= 1 - at `$.scenario`",
        ),
        (
            "format = 2\n" + ENTRY.format("state.buffers", "*") + "scenario = '*'\nfinding = 3",
            "got `int` - at `$.finding`",
        ),
        (ENTRY.format("state.buffers", "*") + "scenario = '*'", "`scenario` needs `format = 2`"),
        pytest.param("a = " + "[" * 100_000, "nested too deeply", id="deep lists"),
        pytest.param("a." * 100_000 + "a = 1", "limit of 500 dots", id="deep keys"),
        pytest.param("format = " + "9" * 10_000, "not valid TOML", id="long number"),
        ("[deviation]\nclause = 'x'", "double brackets"),
        ("[[deviations]]", "Did you mean 'deviation'?"),
        (ENTRY.format("state.bufers", "*"), "deviation 1: unknown clause 'state.bufers'. Did you mean"),
        (ENTRY.format("state.buffers", "latest"), "must be a range"),
        (
            ENTRY.format("state.buffers", "*") + "[[deviation]]\nclause = 'state.buffers'",
            "deviation 2: Object missing required field `reason`",
        ),
        (
            ENTRY.format("state.buffers", "*").replace('"*"', "2.10"),
            "Expected `str`, got `float` - at `$.versions`",
        ),
    ],
)
def test_a_broken_file_is_named_with_its_flaw(text, words, tmp_path):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(UsageError, match=r"known\.toml") as refusal:
        read_deviations(tmp_path / "known.toml")
    assert words in str(refusal.value)


def test_another_encoding_is_refused_with_the_cure(tmp_path):
    (tmp_path / "known.toml").write_text(SAMPLE.read_text(), "utf-16")
    with pytest.raises(UsageError, match="save it as UTF-8"):
        read_deviations(tmp_path / "known.toml")


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from("12"), st.integers(0, 600), st.integers(0, 8), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, version, start, length, patch):
    path = tmp_path_factory.getbasetemp() / "damaged.toml"
    data = SAMPLE.with_name(f"known-{version}.toml").read_bytes()
    path.write_bytes(data[:start] + patch + data[start + length :])
    with suppress(UsageError):
        assert all(deviation.reason and deviation.versions for deviation in read_deviations(path))


@pytest.mark.parametrize(
    ("versions", "outcome"), [("1.0", "known"), (">=0.9,<2", "known"), ("<1", "violation")]
)
def test_a_deviation_excuses_a_violation_in_its_versions(versions, outcome, tmp_path):
    (result,) = judge_all(
        "faulty:RoundsToHalf", "state.round-trip", known=known(tmp_path, "state.round-trip", versions)
    )
    assert result.outcome == outcome
    assert result.actual


@pytest.mark.parametrize(
    ("backend", "outcome"), [("Raises", "error"), ("Segfaults", "crash"), ("LacksALibrary", "not-run")]
)
def test_it_excuses_nothing_else(backend, outcome, tmp_path):
    clause = "state.wrapper-round-trip"
    (result,) = judge_all(f"broken:{backend}", clause, known=known(tmp_path, clause))
    assert (result.outcome, result.stale) == (outcome, False)


@pytest.mark.parametrize(
    ("python", "outcome"),
    [(">=3", "known"), ("{}.{}".format(*sys.version_info), "known"), ("<3.11", "violation")],
)
def test_a_deviation_may_hold_on_some_pythons_only(python, outcome, tmp_path):
    path = known(tmp_path, "state.round-trip")
    path.write_text(f'{path.read_text()}python = "{python}"')
    (result,) = judge_all("faulty:RoundsToHalf", "state.round-trip", known=path)
    assert result.outcome == outcome


def test_a_known_violation_is_shown_and_passes_the_run(tmp_path):
    done, _ = run_report("faulty:RoundsToHalf", tmp_path, "--select", "state.round-trip", "--known", SAMPLE)
    assert done.returncode == 0
    assert "Weights are stored in half precision.\n  link      https://example.org/issues/7" in done.stdout


def test_a_stale_deviation_fails_the_run(tmp_path):
    done, results = run_report("plain:PlainBackend", tmp_path, "--select", "state.[rb]*", "--known", SAMPLE)
    assert done.returncode == 1
    assert [clause for clause, result in results.items() if result["stale"]] == ["state.round-trip"]
    assert "stale: state.round-trip" in done.stdout
