from hypothesis import given, settings
from hypothesis import strategies as st

from trainconform.faults.content import Content, ContentStore, changed_span

QUICK = settings(derandomize=True, deadline=None, max_examples=100)
WRITES = st.tuples(st.integers(0, 40), st.binary(min_size=1, max_size=20))


@QUICK
@given(st.lists(st.one_of(WRITES, st.integers(0, 60)), max_size=12), st.integers(0, 60))
def test_each_stage_keeps_the_bytes_that_a_file_would_have(steps, most):
    stages = [(Content(), b"")]
    for step in steps:
        content, data = stages[-1]
        if isinstance(step, int):
            stages.append((content.resized(step), data[:step].ljust(step, b"\0")))
        else:
            offset, new = step
            stages.append(
                (
                    content.written(offset, new),
                    data[:offset].ljust(offset, b"\0") + new + data[offset + len(new) :],
                )
            )
        content.written(0, b"a branch, which no other stage may see")
    for content, data in stages:
        assert (content.read(), content.read(most), content.size) == (data, data[:most], len(data))
        assert b"".join(content.chunks(most // 2, most)) == data[most // 2 : most]
        assert stages[-1][0].starts_with(content) == stages[-1][1].startswith(data)


@QUICK
@given(st.binary(max_size=30), st.binary(min_size=1, max_size=30), st.integers(0, 30))
def test_a_torn_overwrite_has_new_bytes_and_then_old_ones(old, new, cut):
    before = Content().written(0, old)
    assert before.torn(before.written(0, new), 0, cut).read() == new[:cut] + old[len(new[:cut]) :]


@QUICK
@given(st.binary(max_size=20), st.binary(max_size=20), st.sampled_from([0, 4090, 9000]))
def test_the_changed_span(before, after, padding):
    before, after = bytes(padding) + before, bytes(padding) + after
    changed = [at for at, byte in enumerate(after) if before[at : at + 1] != bytes([byte])]
    expected = (changed[0], changed[len(changed) // 2], changed[-1] + 1) if changed else None
    in_pieces = Content().written(0, after[:7]).written(len(after[:7]), after[7:])
    assert changed_span(Content().written(0, before), in_pieces) == expected


def test_a_store_keeps_the_same_bytes_once(tmp_path):
    (tmp_path / "file").write_bytes(data := bytes(range(256)) * 100)
    store = ContentStore(tmp_path / "store")
    first, second = store.read_file(tmp_path / "file"), store.read_file(tmp_path / "file")
    (block,) = (tmp_path / "store").iterdir()
    assert first.read() == second.read() == block.read_bytes() == data
