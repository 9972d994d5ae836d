"""The scenarios after which a clause can continue, if a known deviation excuses their violation.

List one only if nothing later in its clause depends on its results or its files. The points of a sweep need
no entry. Any other known deviation ends its clause, and the result says so.
"""

_ALL_INDEPENDENT = {
    "snapshot": "keeps-newest spares-other-files on-error on-interrupt ignores-mtime old-file-removed",
    "trainer": "stops-at-limit",
    "state": "file-round-trip tied-weights mismatch-reported rejected-load-changes-nothing "
    "optimizer-round-trip moments-follow-parameters crosses-modes",
    "precision": "small-updates",
    "loader": "covers-epoch order-ignores-workers reshuffles worker-randomness draws-ignore-workers "
    "ranks-partition stream-not-duplicated kept-batches paddle-sampler-order worker-error worker-death "
    "no-short-epoch no-leftovers",
    "autotune": "disabled-keeps-workers same-samples same-order distributed-sampler any-loader "
    "enable-alone finds-faster-setting config-file config-warnings platform-rule",
    "monitor": "missing-variable silent-after-stop stops-promptly",
    "resume": "step-count",
    "crash": "no-litter",
    "parallel": "equals-one-process ranks-start-equal sharded-equals-replicated minimize-refused "
    "sharded-round-trip resume-per-rank resume-other-world rank-failure-ends-job hang-ends-job",
    "graph": "not-a-program-refused",
    "tensor": "fill async-copy",
    "text": "pre-split padding",
}
INDEPENDENT: dict[str, tuple[str, ...]] = {
    **{f"{area}.{name}": ("*",) for area, names in _ALL_INDEPENDENT.items() for name in names.split()},
    "snapshot.keeps-best": ("* and a restart to *",),
    "resume.exact": ("*; restart 3",),
    "monitor.restartable": ("start, stop, start*",),
}
"""Patterns of scenario names, by clause id."""
