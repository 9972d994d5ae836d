import pytest

from recorded import record
from trainconform.faults.durability import Checkpoint, Durability
from verdicts import needs_strace, skip_without_rwf_dsync

pytestmark = needs_strace
START = "sync(put('old') and 'old'); sync('.'); os.mkdir('../saved')\n"
NAMELESS = "os.write(file := os.open('.', os.O_RDWR | os.O_TMPFILE), b'new')"
LINK = "os.link(f'/proc/self/fd/{file}', 'new', src_dir_fd=file); sync('.'); os.unlink('old')"
MAP = "memory = mmap.mmap(put('new', bytes(9000)), 0); sync('new'); memory[8999] = 1"
FINISH = "sync('.'); os.unlink('old')"
NOT_SYNCED = "was not synced"
LOOSE = "was in a folder that was not synced"

# A save that follows one of `old`, the name of its own file, and what is amiss when the old one goes.
SAVES = [
    (f"put('new'); sync('new'); {FINISH}", "new", {}),
    (f"put('new'); {FINISH}", "new", {"new": NOT_SYNCED}),
    ("put('new'); sync('new'); os.unlink('old')", "new", {"new": LOOSE}),
    ("os.unlink('old'); put('new')", "new", {"new": "did not exist yet"}),
    ("os.mkdir('d'); put('d/new'); sync('d/new'); sync('d'); os.unlink('old')", "d/new", {"d": LOOSE}),
    ("put('draft'); sync('draft'); os.rename('draft', 'old')", "old", {}),
    ("put('draft'); os.rename('draft', 'old'); sync('old')", "old", {"old": NOT_SYNCED}),
    ("put('old', b'y' * 100, os.O_SYNC)", "old", {"old": "was not complete yet"}),
    (f"{NAMELESS}; os.fsync(file); {LINK}", "new", {}),
    (f"{NAMELESS}; {LINK}", "new", {"new": NOT_SYNCED}),
    (f"{MAP}; {FINISH}", "new", {"new": NOT_SYNCED}),
    (f"{MAP}; memory.flush(); {FINISH}", "new", {}),
    (f"{MAP}; memory.flush(0, 4096); {FINISH}", "new", {"new": NOT_SYNCED}),
    ("libc.syncfs(put('new')); os.unlink('old')", "new", {}),
    (f"put('new'); libc.syncfs(os.open('/proc', os.O_RDONLY)); {FINISH}", "new", {"new": NOT_SYNCED}),
    (f"put('new', flags=os.O_DSYNC); {FINISH}", "new", {}),
    (f"os.pwritev(put('new', b''), [b'new'], 0, os.RWF_DSYNC); {FINISH}", "new", {}),
    (f"os.pwritev(put('new'), [b'end'], 100, os.RWF_DSYNC); {FINISH}", "new", {"new": NOT_SYNCED}),
    ("put('draft'); sync('draft'); exchange('draft', 'old'); os.unlink('draft')", "old", {}),
    ("put('draft'); exchange('draft', 'old'); sync('old'); os.unlink('draft')", "old", {"old": NOT_SYNCED}),
    ("put(draft := os.environ['TMPDIR'] + '/d'); sync(draft); os.rename(draft, 'old')", "old", {}),
    ("put(draft := os.environ['TMPDIR'] + '/d'); os.rename(draft, 'old')", "old", {"old": NOT_SYNCED}),
    ("os.symlink('.', 'here'); put('here/new'); sync('here/new'); sync('here'); os.unlink('old')", "new", {}),
]


@pytest.mark.parametrize(("save", "name", "risks"), SAVES)
def test_what_a_power_cut_could_lose(tmp_path, save, name, risks):
    skip_without_rwf_dsync(save)
    history = record(tmp_path, START + save).history
    saved = next(at for at, each in enumerate(history.operations) if each.name == "saved")
    checkpoints = [Checkpoint(saved, ["out/old"]), Checkpoint(len(history.operations) - 1, [f"out/{name}"])]
    durability = Durability(history, checkpoints)
    assert durability.drops_a_checkpoint()
    found = next((each.risks for each in durability.exposures()), {})
    assert found == {f"out/{key}": risk for key, risk in risks.items()}
