import pytest

from trainconform.audit.checkpoints.rows import read_rows
from trainconform.faults.content import Content


def rows(text, header=""):
    return read_rows(Content().written(0, text.encode()), header)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("step,loss\n3,0.5\n", "loss,step,val_loss\n0.5,3,\n"),
        ("Mon Jan  4 09:59:59 2027 step   3 loss 0.5", "Tue Feb 16 10:00:00 2027 step 3 loss 0.5"),
        ("2027-01-04 09:59:59,120 [a3f09c21] step 3", "2027-02-16 10:00:00,007 [77b1e0d4] step 3"),
        ('[{"step": 3, "loss": 0.5}]', '[\n {\n  "loss": 0.5,\n  "step": 3\n }\n]'),
        ('{"step": 3, "best": true}\n', '{"step": 3, "best": false}\n'),
    ],
)
def test_the_same_row_in_two_spellings(one, other):
    assert rows(one)[-1] == rows(other)[-1]
    assert "3" in rows(one)[-1].numbers


def test_any_number_leaves_the_shape_alone():
    found = rows("\n".join(f"step 3 loss {each}" for each in ["0", "-1.5", "1e-05", "nan", "inf"]))
    assert len({row.shape for row in found}) == 1
    assert len(set(found)) == 5


def test_a_table_without_its_header_is_read_with_the_earlier_files():
    assert rows("3,0.5\n6,0.4\n", header="step,loss") == rows("step,loss\n3,0.5\n6,0.4\n")[1:]


def test_each_list_in_a_json_document_has_its_own_rows():
    found = rows('{"name": "a", "train": [0.5, 0.4], "val": [0.7]}')
    assert [row.text for row in found] == ["train: 0.5", "train: 0.4", "val: 0.7"]
