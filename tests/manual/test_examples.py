"""Runs every `sh` and `python` block of the README and the manual.

A block runs in a fresh folder that holds the repository's `examples/`, `reproductions/` and `tests/`.
Words after its language, which Markdown viewers do not show, change that:

    file=NAME       Do not run it, but save it for the later blocks of its page. One of them must name it.
    continues       Run it after the block before, in the same folder; Python goes on in the same program.
    exit=1          The exit status to expect.
    needs=torch,mpi The pytest markers of its test.
    needs=install   It runs pip, so it gets a copy of the repository and an empty virtual environment.
    ci              .ci/run has this very command, and so CI runs it.
    workflow        A GitHub workflow, whose steps test_workflows.py runs.
    output          Each of its lines is in what the block before printed. `...` stands for any text.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WORDS = {"file", "continues", "exit", "needs", "ci", "output", "workflow"}


@dataclass
class Block:
    line: int
    language: str
    words: dict
    text: str

    @property
    def is_run(self):
        return self.language in ("sh", "python") and not self.words.keys() & {"file", "ci"}

    @property
    def needs(self):
        return self.words["needs"].split(",") if "needs" in self.words else []


def blocks_of(page):
    for token in MarkdownIt().parse(page.read_text()):
        if token.type == "fence":
            language, *words = token.info.split() or [""]
            yield Block(token.map[0] + 1, language, dict(w.partition("=")[::2] for w in words), token.content)


def examples_of(page):
    """Each is a block that is run, after the page's earlier files, with all that continues it."""
    examples, files, saved = [], [], 0
    for block in blocks_of(page):
        if "file" in block.words:
            files.append(block)
        elif block.words.keys() & {"continues", "output"}:
            examples[-1] += [*files[saved:], block]
            saved = len(files)
        elif block.is_run:
            examples.append([*files, block])
            saved = len(files)
    for blocks in examples:
        marks = [getattr(pytest.mark, name) for block in blocks for name in block.needs]
        line = next(block.line for block in blocks if block.is_run)
        yield pytest.param(blocks, id=f"{page.name}:{line}", marks=marks)


def prepare(folder, installs):
    """Fill the folder, and return the environment."""
    programs = Path(sys.executable).parent
    if installs:
        shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
        programs = folder.with_name("venv") / "bin"
        subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    else:
        for name in ("examples", "reproductions", "tests"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    return os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "COLUMNS": "200"}


def steps_of(blocks):
    """Python blocks in a row become one program, with their outputs after it."""
    steps = []
    for block in blocks:
        last = next((step for step in reversed(steps) if step.is_run), None)
        if block.is_run and last and block.language == last.language == "python":
            last.text, last.words = last.text + block.text, last.words | block.words
        else:
            steps.append(Block(**vars(block)))
    return steps


@pytest.mark.parametrize("blocks", [example for page in PAGES for example in examples_of(page)])
def test_an_example_runs(blocks, tmp_path):
    folder, printed = tmp_path / "work", ""
    env = prepare(folder, any("install" in block.needs for block in blocks))
    for step in steps_of(blocks):
        if "file" in step.words:
            (folder / step.words["file"]).write_text(step.text)
        elif "output" in step.words:
            for line in step.text.splitlines():
                pattern = ".*".join(re.escape(part.strip()) for part in " ".join(line.split()).split("..."))
                assert re.search(pattern, " ".join(printed.split())), f"{line!r} is not in:\n{printed}"
        else:
            script = folder / "example.py" if step.language == "python" else tmp_path / "example.sh"
            script.write_text(step.text)
            command = [sys.executable] if step.language == "python" else ["bash", "-e", "-o", "pipefail"]
            done = subprocess.run(
                [*command, script], cwd=folder, env=env, capture_output=True, text=True, timeout=1800
            )
            printed = done.stdout + done.stderr
            assert done.returncode == int(step.words.get("exit", 0)), f"line {step.line}:\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes_the_tests(page):
    blocks = list(blocks_of(page))
    for index, block in enumerate(blocks):
        where = f"{page.name}:{block.line}"
        assert block.words.keys() <= WORDS, where
        assert block.language in ("sh", "python", "text") or block.words.keys() & {"file", "workflow"}, where
        if "file" in block.words:
            stem = Path(block.words["file"]).stem
            assert any(stem in later.text for later in blocks[index + 1 :]), f"{where} is never used"
        elif "ci" in block.words:
            assert block.text.strip() in (ROOT / ".ci/run").read_text(), where
        elif "pip install" in block.text and block.is_run:
            assert "install" in block.needs, where
