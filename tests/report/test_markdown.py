"""The Markdown report, as a parser of GitHub's dialect reads it."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from bench.sample import bench_report
from report.samples import audit, document, hostile, result, saved, whole_run
from trainconform.clauses import CLAUSES
from trainconform.cli import main
from trainconform.report import json_report
from verdicts import run_report

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def markdown_of(folder, *documents):
    assert main(["report", *map(str, saved(folder, *documents)), "--markdown", str(folder / "out.md")]) == 0
    return (folder / "out.md").read_text()


def table_of(text):
    rows, in_row = [], False
    for token in PARSER.parse(text):
        rows += [[]] if token.type == "tr_open" else []
        in_row = token.type == "tr_open" or (in_row and token.type != "tr_close")
        if in_row and token.type == "inline":
            rows[-1].append("".join(child.content for child in token.children))
    return rows


def test_run_writes_it(tmp_path):
    path = tmp_path / "summary.md"
    path.touch()  # as GitHub does
    _, results = run_report(
        "faulty:DeletesOneAtATime", tmp_path, "--select", "snapshot.l*", "--markdown", path
    )
    failed = results["snapshot.limit-lowered"]
    assert table_of(path.read_text())[1] == [
        failed["clause"],
        failed["level"],
        "✗ violation",
        failed["message"],
    ]
    assert "selected with `--select 'snapshot.l*'`" in path.read_text()


def test_new_failures_come_first_and_full_passes_are_only_counted(tmp_path):
    known = result("snapshot.keeps-newest", "known", known={"reason": "Why."}, passes_with=["keep=True"])
    first = whole_run(
        "one", known, result("text.padding", "violation"), result("state.buffers", partial="1 of 2")
    )
    lacks = result("snapshot.keeps-newest", "unsupported", lacking_in="adapter")
    second = document("two", lacks, selection={"select": ["snapshot"], "level": []})
    text = markdown_of(tmp_path, first, second, json.loads(json_report.render(bench_report())))
    assert [row[:1] + row[2:] for row in table_of(text)[:4]] == [
        ["Clause", "one", "two"],
        ["text.padding", "✗ violation", "not selected"],
        [
            "snapshot.keeps-newest",
            "✗ known failure; passes with keep=True",
            "· unsupported; not in the adapter",
        ],
        ["state.buffers", "✓ pass; partial: 1 of 2", "not selected"],
    ]
    assert table_of(text)[5][2].startswith("2.00x: 1.00 s")
    assert f"2 failed (1 known), {len(CLAUSES) - 2} passed" in text


def test_an_audit_leads_with_its_verdict_and_its_worst_problem(tmp_path):
    kill = result(
        "audit.kill-during-save", "violation", cause="in place", fix="rename", timeline="UNSAFE create"
    )
    text = markdown_of(tmp_path, audit("python train.py", result("audit.exact-resume", "violation"), kill))
    order = [
        "Not safe to launch",
        "python train.py",
        "1. `audit.kill-during-save`",
        "Cost",
        "in place",
        "rename",
    ]
    positions = [text.index(words) for words in [*order, "UNSAFE create", "2. `audit.exact-resume`"]]
    assert positions == sorted(positions)


def test_it_fits_in_a_comment_and_says_what_it_left_out(tmp_path):
    failures = [result(clause, "violation", message="é" * 900, output="x" * 70_000) for clause in CLAUSES]
    text = markdown_of(tmp_path, whole_run("mine", *failures))
    assert len(text.encode()) < 65_536
    assert f"{len(CLAUSES)} failed" in text
    *_, opening, last, _ = PARSER.parse(text)
    assert (opening.type, last.content.startswith("The rest does not fit")) == ("paragraph_open", True)


PIECES = [
    "`",
    "```",
    "~~~",
    "|",
    "\\",
    "\n",
    "\r",
    "\n\n",
    " ",
    "\t",
    "# ",
    "*",
    "</details>",
    "<b>",
    "\u2028",
    "\0",
]
BAIT = ["@EVIL", "[EVIL](https://example.org)", "<img src=EVIL>"]


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.sampled_from(PIECES + BAIT), max_size=8).map("".join), st.sampled_from(BAIT))
def test_users_text_is_only_ever_code(tmp_path, pieces, bait):
    text = pieces + bait + pieces
    bench = json.loads(json_report.render(bench_report(name=text, machine=text, warnings=[text])))
    bench["bench"]["measurements"][0] |= {"name": text, "note": text}
    bench["bench"]["measurements"][3]["reason"] = text
    for reports in (
        [hostile(text)],
        [hostile(text, device="")],
        [hostile(text), hostile(text, device=""), bench],
    ):
        tokens = PARSER.parse(markdown_of(tmp_path, *reports))
        leaves = [leaf for token in tokens for leaf in token.children or [token]]
        assert {leaf.type for leaf in leaves if "EVIL" in leaf.content} == {"code_inline", "fence"}
        tags = "".join(leaf.content for leaf in leaves if leaf.type.startswith("html"))
        assert tags.count("<details>") == tags.count("</details>")


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ([], "--html FILE or --markdown FILE"),
        (["--markdown", "other.json"], "looks like a report"),
        (["--markdown", "same", "--html", "same"], "another argument names that file"),
    ],
)
def test_wrong_usage(tmp_path, monkeypatch, capsys, flags, error):
    monkeypatch.chdir(tmp_path)
    (report,) = saved(tmp_path, whole_run("mine"))
    assert main(["report", str(report), *flags]) == 2
    assert (error in capsys.readouterr().err, list(tmp_path.iterdir())) == (True, [report])
