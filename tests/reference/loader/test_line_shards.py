"""A ShardedStream over text files, as editors and other programs leave them."""

import gzip
import json
from itertools import islice

import psutil
import pytest

from trainref.io import DataLoader, ShardedStream

LINES = [f"{index} caf\u00e9 \u2028\u0085\x0c \U0001f600 " for index in range(12)]
FORMS = {
    "plain": "\n".join(LINES) + "\n",
    "no final newline": "\n".join(LINES),
    "CRLF": "\r\n".join(LINES) + "\r\n",
    "CR": "\r".join(LINES),
    "BOM": "\ufeff" + "\n".join(LINES),
    "joined files with BOMs": "".join(f"\ufeff{line}\n" for line in LINES),
    "blank lines": "\ufeff\n" + "\n \t\r\n\n".join(LINES) + "\n\n",
}


def loader(*paths, workers=0, size=None, **options):
    return DataLoader(ShardedStream(paths, **options), batch_size=size, num_workers=workers)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_lines_from_any_cut(form, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(FORMS[form].encode())
    (empty := tmp_path / "empty.txt").touch()
    assert list(loader(empty, path)) == LINES
    expected = list(loader(empty, path, shuffle_buffer=4))
    for cut in range(1, len(LINES)):
        first, second = (loader(empty, path, shuffle_buffer=4) for _ in range(2))
        before = list(islice(first, cut))
        second.set_state_dict(first.state_dict())
        assert before + list(second) == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_line_is_named_also_after_a_resume(workers, tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(b"1\r\n\r\n2\r\n3\r\n{4\r\n")
    first, second = (loader(path, workers=workers, transform=json.loads) for _ in range(2))
    assert list(islice(first, 2)) == [1, 2]
    second.set_state_dict(first.state_dict())
    with pytest.raises(ValueError, match=r"a\.jsonl, line 5: transform raised JSONDecodeError"):
        list(second)


@pytest.mark.parametrize(
    ("content", "line"), [(b"a\n\ncaf\xe9\n", 3), ("a\nb\n".encode("utf-16"), 1), (gzip.compress(b"a\n"), 1)]
)
def test_other_bytes_than_utf_8_are_refused(content, line, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=rf"a\.txt, line {line} is not UTF-8 text"):
        list(loader(path, shuffle_buffer=4))


def test_a_moved_file_resumes_and_a_changed_one_is_refused(tmp_path):
    (path := tmp_path / "a.txt").write_text("a\nb\nc\n")
    first = loader(path)
    next(iter(first))
    (tmp_path / "moved").mkdir()
    second = loader(moved := path.rename(tmp_path / "moved" / "a.txt"))
    second.set_state_dict(first.state_dict())
    assert list(second) == ["b", "c"]
    moved.write_text("z\na\nb\nc\n")
    with pytest.raises(ValueError, match=r"'a.txt \(6 bytes\)' in the state and 'a.txt \(8 bytes\)' here"):
        loader(moved).set_state_dict(first.state_dict())


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes that a process reads")
def test_a_resume_deep_in_a_file_reads_little_of_it(tmp_path):
    (path := tmp_path / "a.txt").write_text("".join(f"{index:999}\n" for index in range(10_000)))
    first, second = (loader(path, size=10, shuffle_buffer=16) for _ in range(2))
    batches = iter(first)
    assert len(list(islice(batches, 900))) == 900
    expected_state, expected = first.state_dict(), next(batches)
    before = psutil.Process().io_counters().read_chars
    second.set_state_dict(expected_state)
    assert next(iter(second)) == expected
    assert psutil.Process().io_counters().read_chars - before < path.stat().st_size / 4
