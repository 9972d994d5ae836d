"""The table of docs/bench.md."""

import backends

from bench.sample import MIB, USUAL, bench_report


def test_a_backend_is_a_row_and_what_it_lacks_a_dash():
    lines = backends.table([bench_report(USUAL[:1]), bench_report(USUAL[1:2], name="other")]).splitlines()
    assert lines[0] == "512 MiB of state, saved to ext4; 2 cores."
    assert lines[-2:] == ["| toy 1.0 | 1.00 s<br>2.00x | - |", "| other 1.0 | - | 1.50 s<br>3.00x |"]
    assert len(backends.GENERATED.findall(backends.PAGE.read_text())) == 1


def test_doubtful_figures_are_not_published():
    sound = bench_report(USUAL[:4])
    assert backends.objections([sound, sound]) == []
    assert backends.objections([bench_report()]) == ["toy: restart: the process was killed by SIGSEGV"]
    assert backends.objections([bench_report(USUAL[:4], warnings=["It was busy."])]) == ["toy: It was busy."]
    assert "the set-ups differ" in backends.objections([sound, bench_report(USUAL[:4], size=MIB)])[0]
