"""The transformer example, run as a user would."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import trainref
from reference.test_examples import run

EXAMPLE = Path(__file__).parents[2] / "examples" / "transformer.py"


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # on a busy machine, more threads wait for each other


def outcome(out):
    lines = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    weights = trainref.jit.load(out / "model").state_dict().values()
    return (
        [(line["iteration"], line["loss"]) for line in lines],
        [weight.numpy().tobytes() for weight in weights],
        (out / "model.onnx").read_bytes(),
    )


@pytest.mark.slow
def test_it_learns_survives_a_kill_and_is_exported(tmp_path):
    straight, killed, options = (
        tmp_path / "straight",
        tmp_path / "killed",
        [EXAMPLE, "--steps", "60", "--out"],
    )
    whole = run(*options, straight)
    assert whole.returncode == 0, whole.stderr
    # Characters' frequencies alone give more than 3.
    assert float(re.search(r"held-out loss: (\S+)", whole.stdout)[1]) < 2.8

    assert run(*options, killed, "--kill-at", "55").returncode == -9
    resumed = run(*options, killed)
    assert resumed.stderr.startswith("Resuming after iteration 50, from ")
    assert resumed.stdout.replace(str(killed), str(straight)) == whole.stdout
    assert outcome(killed) == outcome(straight)

    alphabet = (killed / "alphabet.txt").read_bytes().decode()
    loaded, session = trainref.jit.load(killed / "model"), onnxruntime.InferenceSession(killed / "model.onnx")
    for texts in (["a"], ["The class of", "a function i", "n the module"]):
        ids = np.array([[alphabet.index(character) for character in text] for text in texts])
        np.testing.assert_allclose(session.run(None, {"ids": ids})[0], loaded(ids), 1e-5, 1e-5)


@pytest.mark.slow
def test_it_takes_a_text_of_ones_own(tmp_path):
    text = tmp_path / "text.txt"
    options = [EXAMPLE, "--text", text, "--steps", "2", "--out", tmp_path]
    assert "cannot read" in run(*options).stderr
    text.write_text("über ", encoding="utf-8")
    assert "the text has 5 characters" in run(*options).stderr
    text.write_text("über " * 128, encoding="utf-8")
    assert run(*options).returncode == 0
    assert (tmp_path / "alphabet.txt").read_text(encoding="utf-8") == " berü"
