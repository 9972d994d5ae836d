"""The scenarios, outside sweeps, after whose known deviation a clause can go on.

List one only if nothing later in its clause uses what it makes or leaves. A clause that is not listed
ends at a known deviation, and its result says so.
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
"""By clause, patterns of its scenarios."""
