# pathlib would double the time that a script takes to start.
# ruff: noqa: F821, PTH103, PTH104, PTH105, PTH106, PTH108, PTH110, PTH112, PTH114, PTH119, PTH120, PTH123
# ruff: noqa: PTH208, PTH211
"""The parts of every script. This file is never imported: `scripts.py` cuts it up.

`name__feature__a__b` is the function `name` in a recipe whose feature has the value a or b. Where none fits,
it is the plain `name`. Heavy modules are imported where they are used, so that a script starts quickly.
"""

import os
import struct
import sys
import zlib

OUT = sys.argv[1]
STEPS, SAVE_EVERY, SIZE, SEED = 8, 2, 640, 1
WEIGHTS = struct.Struct(f"{SIZE}d")
FIRST_STEP, SIGNALS = [], []


def main():
    make_home()
    step, rng, weights = restore() or (0, SEED, WEIGHTS.pack(*[1.0] * SIZE))
    print("start at step", step, flush=True)
    finished = [step] if step else []
    FIRST_STEP.append(step)
    open_log(step)
    catch_sigterm()
    while step < STEPS:
        if SIGNALS:
            sys.exit(143)
        rng, weights = train(rng, weights)
        step += 1
        log(step, weights)
        if step % SAVE_EVERY == 0 and run_saver(step, files_of(step, rng, weights), finished):
            finished.append(step)
    with open(f"{OUT}/final.bin", "wb") as file:
        file.write(weights)


def train(rng, weights):
    """Every bit of both has a say in the result."""
    rng = (rng * 6364136223846793005 + 1442695040888963407) % 2**64
    noise = zlib.crc32(weights, rng >> 32) / 2**32
    return rng, WEIGHTS.pack(
        *[0.9 * each + (noise * at) % 1 for at, each in enumerate(WEIGHTS.unpack(weights))]
    )


def save(step, files, finished):
    prune_before(finished)
    publish(path_of(step), files)
    sync_folder(home())
    announce(path_of(step))
    prune_after([*finished, step])


# What SIGTERM does.


def catch_sigterm():
    pass


def catch_sigterm__sigterm__stops():
    import _signal

    _signal.signal(_signal.SIGTERM, lambda number, _: SIGNALS.append(number))


def catch_sigterm__sigterm__ignored():
    import _signal

    _signal.signal(_signal.SIGTERM, _signal.SIG_IGN)


# The log.


def open_log(step):
    pass


def open_log__log__trimmed(step):
    if os.path.exists(f"{OUT}/log.txt"):
        os.truncate(f"{OUT}/log.txt", step * len(row(0, bytes(8))))


def open_log__log__wiped(step):
    remove(f"{OUT}/log.txt")


def row(step, weights):
    return f"step {step:3} loss {struct.unpack('d', weights[-8:])[0]:9.6f}\n"


def log(step, weights):
    with open(f"{OUT}/log.txt", "a") as file:
        file.write(row(step, weights))


def log__log__none(step, weights):
    pass


# Where the checkpoints are.


def home():
    return f"{OUT}/checkpoints"


def home__home__out():
    return OUT


def make_home():
    os.makedirs(OUT, exist_ok=True)
    sync_folder(os.path.dirname(OUT))
    add_home()
    sync_homes_parent()


def add_home():
    os.makedirs(home(), exist_ok=True)


def add_home__home__linked_folder():
    os.makedirs(f"{OUT}/volume", exist_ok=True)
    if not os.path.islink(home()):
        os.symlink("volume", home())


def path_of(step):
    return f"{home()}/step-{step:04}"


def path_of__rotate__one_slot(step):
    return f"{home()}/checkpoint"


def numbered():
    """The newest first."""
    names = [name for name in os.listdir(home()) if name.startswith("step-") and "." not in name]
    return [f"{home()}/{name}" for name in sorted(names, reverse=True)]


def remove(path):
    if os.path.isdir(path) and not os.path.islink(path):
        for name in sorted(os.listdir(path)):
            os.unlink(f"{path}/{name}")
        os.rmdir(path)
    elif os.path.lexists(path):
        os.unlink(path)


# What is in them.


def files_of(step, rng, weights):
    """By what follows the checkpoint's path."""
    return {"": sealed(encoded(step, rng, weights))}


def files_of__layout__folder(step, rng, weights):
    return {"/model": sealed(encoded(0, 0, weights)), "/progress": sealed(encoded(step, rng, b""))}


def load(path):
    return read(path, WEIGHTS.size)


def load__layout__folder(path):
    return *read(f"{path}/progress", 0)[:2], read(f"{path}/model", WEIGHTS.size)[2]


def read(path, size):
    with open(path, "rb") as file:
        step, rng, weights = decoded(unsealed(file.read()))
    if len(weights) != size:
        raise ValueError(f"{path} is cut short")
    return step, rng, weights


def encoded(step, rng, weights):
    return struct.pack("QQ", step, rng) + weights


def decoded(data):
    return *struct.unpack("QQ", data[:16]), data[16:]


def encoded__format__pickle(step, rng, weights):
    import _pickle

    return _pickle.dumps({"step": step, "rng": rng.to_bytes(8), "weights": weights})


def decoded__format__pickle(data):
    import _pickle

    state = _pickle.loads(data)
    return state["step"], int.from_bytes(state["rng"]), state["weights"]


def sealed(data):
    return data + zlib.crc32(data).to_bytes(4)


def unsealed(data):
    if sealed(data[:-4]) != data:
        raise ValueError("the checksum is wrong")
    return data[:-4]


def sealed__checksum__none(data):
    return data


def unsealed__checksum__none(data):
    return data


# How a file is written.


def write_file(path, data, flags=os.O_TRUNC):
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | flags | open_flags(), 0o644)
    try:
        fill(descriptor, data)
        sync_filled(descriptor)
    finally:
        os.close(descriptor)


def write_file__write__tmpfile(path, data):
    descriptor = os.open(os.path.dirname(path), os.O_RDWR | os.O_TMPFILE, 0o644)
    try:
        fill(descriptor, data)
        sync_filled(descriptor)
        remove(path)
        # With a dir_fd, Python calls linkat and has it follow the link.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
    finally:
        os.close(descriptor)


def open_flags():
    return 0


def open_flags__write__o_sync():
    return os.O_SYNC


def write_all(descriptor, data):
    while data:
        data = data[os.write(descriptor, data) :]


def fill(descriptor, data):
    write_all(descriptor, data)


def fill__write__chunks(descriptor, data):
    for at in range(0, len(data), 2000):
        write_all(descriptor, data[at : at + 2000])


def fill__write__pwrite(descriptor, data):
    at = 0
    while at < len(data):
        at += os.pwrite(descriptor, data[at : at + 3000], at)


def fill__write__rwf_dsync(descriptor, data):
    at = 0
    while at < len(data):
        at += os.pwritev(descriptor, [data[at:]], at, os.RWF_DSYNC)


def fill__write__mmap__mmap_msync(descriptor, data):
    import mmap

    os.ftruncate(descriptor, len(data))
    with mmap.mmap(descriptor, len(data)) as memory:
        store(descriptor, memory, data)
        flush(memory)


def store(descriptor, memory, data):
    memory.write(data)


def store__sync__before_last_store(descriptor, memory, data):
    memory.write(data[:-12])
    os.fsync(descriptor)
    memory.write(data[-12:])


def flush(memory):
    pass


def flush__write__mmap_msync(memory):
    memory.flush()


def write_note(path, text):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
    try:
        write_all(descriptor, text.encode())
        sync(descriptor)
    finally:
        os.close(descriptor)


# How a checkpoint gets its name.


def write_checkpoint(path, files):
    write_file(path, files[""])


def write_checkpoint__layout__folder(path, files):
    os.makedirs(path, exist_ok=True)
    for name, data in files.items():
        write_file(path + name, data)
    sync_folder(path)


def drafted(files):
    remove(draft := f"{home()}/draft")
    write_checkpoint(draft, files)
    return draft


def publish__publish__direct(path, files):
    write_checkpoint(path, files)


def publish__publish__in_place(path, files):
    for name, data in files.items():
        os.makedirs(os.path.dirname(path + name), exist_ok=True)
        write_file(path + name, data, flags=0)
        sync_folder(os.path.dirname(path + name))


def publish__publish__replace(path, files):
    draft = drafted(files)
    if os.path.isdir(path):
        remove(path)  # From a save that never finished.
    os.replace(draft, path)


def publish__publish__replace_each(path, files):
    os.makedirs(path, exist_ok=True)
    for name, data in files.items():
        write_file(f"{path}{name}.tmp", data)
        os.replace(f"{path}{name}.tmp", path + name)
    sync_folder(path)


def publish__publish__delete_then_rename(path, files):
    draft = drafted(files)
    remove(path)
    os.rename(draft, path)


def publish__publish__backup(path, files):
    draft = drafted(files)
    if os.path.exists(path):
        remove(f"{path}.bak")
        os.rename(path, f"{path}.bak")
    os.rename(draft, path)


def publish__publish__exchange(path, files):
    draft = drafted(files)
    if not os.path.exists(path):
        return os.rename(draft, path)
    call_libc("renameat2", -100, draft.encode(), -100, path.encode(), 2)  # AT_FDCWD, RENAME_EXCHANGE
    sync_folder(home())
    return remove(draft)


def publish__publish__move_from_tmp(path, files):
    import shutil

    write_file(draft := f"{os.environ['TMPDIR']}/draft-{os.getpid()}", files[""])
    shutil.move(draft, path)
    on_path(sync_file, path)


def publish__publish__copyfile(path, files):
    import shutil

    shutil.copyfile(draft := drafted(files), path)
    on_path(sync_file, path)
    remove(draft)


def call_libc(name, *arguments):
    import ctypes

    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


# What is synced.


def on_path(act, path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        act(descriptor)
    finally:
        os.close(descriptor)


def sync(descriptor):
    os.fsync(descriptor)


def sync__sync__none(descriptor):
    pass


def sync__sync__syncfs(descriptor):
    call_libc("syncfs", descriptor)


def sync__sync__syncfs_elsewhere(descriptor):
    on_path(lambda other: call_libc("syncfs", other), "/proc")


def sync_file(descriptor):
    sync(descriptor)


def sync_file__sync__folders(descriptor):
    pass


def sync_filled(descriptor):
    sync_file(descriptor)


def sync_filled__sync__before_last_store(descriptor):
    pass


def sync_folder(path):
    on_path(sync, path)


def sync_folder__sync__none__files(path):
    pass


def sync_folder__sync__not_home(path):
    if path != home():
        on_path(sync, path)


def sync_homes_parent():
    sync_folder(OUT)


def sync_homes_parent__sync__not_homes_parent():
    pass


# How a restart learns which is the newest.


def announce(path):
    pass


def announce__find__marker(path):
    write_note(marker_of(path), "")
    sync_folder(os.path.dirname(marker_of(path)))


def marker_of(path):
    return f"{path}.done"


def marker_of__layout__folder(path):
    return f"{path}/DONE"


def announce__find__symlink__hardlink__pointer(path):
    remove(draft := f"{home()}/latest.tmp")
    refer(draft, path)
    os.replace(draft, f"{home()}/latest")
    sync_folder(home())


def announce__find__symlink_made_anew(path):
    remove(f"{home()}/latest")
    refer(f"{home()}/latest", path)
    sync_folder(home())


def announce__find__pointer_in_place(path):
    refer(f"{home()}/latest", path)
    sync_folder(home())


def refer(latest, path):
    os.symlink(os.path.basename(path), latest)


def refer__find__hardlink(latest, path):
    os.link(path, latest)


def refer__find__pointer__pointer_in_place(latest, path):
    write_note(latest, os.path.basename(path))


def followed(latest):
    return latest


def followed__find__pointer__pointer_in_place(latest):
    with open(latest, encoding="latin1") as file:
        return f"{home()}/{file.read()}"


def candidates():
    """The best first."""
    latest = f"{home()}/latest"
    return [followed(latest), *numbered()] if os.path.lexists(latest) else []


def candidates__find__marker():
    return [path for path in numbered() if os.path.exists(marker_of(path))]


def candidates__find__name():
    return by_name()


def by_name():
    return numbered()


def by_name__rotate__one_slot():
    return [path for path in with_backup(path_of(0)) if os.path.exists(path)]


def with_backup(path):
    return [path]


def with_backup__unreadable__fall_back(path):
    return [path, f"{path}.bak"]


def newest():
    return next(map(load, candidates()), None)


def newest__unreadable__fall_back():
    for path in candidates():
        try:
            return load(path)
        except Exception:
            print("passing over", os.path.basename(path), flush=True)
    return None


def restore():
    return newest()


def restore__forgets__rng():
    return (state := newest()) and (state[0], SEED, state[2])


def restore__forgets__step():
    return (state := newest()) and (0, *state[1:])


def restore__forgets__everything():
    return None


# Which are kept. Only a save that finished counts.


def keep(how_many, finished):
    for path in reversed(prunable()):
        if finished and path <= path_of(finished[-1]) and path not in map(path_of, finished[::-1][:how_many]):
            unmark(path)
            remove(path)


def prunable():
    return numbered()


def prunable__prunes__own():
    return [path for path in numbered() if path > path_of(FIRST_STEP[0])]


def unmark(path):
    pass


def unmark__find__marker(path):
    remove(marker_of(path))


def prune_before(finished):
    pass


def prune_before__rotate__delete_first(finished):
    keep(0, finished)


def prune_before__rotate__oldest_first(finished):
    keep(1, finished)


def prune_after(finished):
    pass


def prune_after__rotate__keep_one(finished):
    keep(1, finished)


def prune_after__rotate__keep_two(finished):
    keep(2, finished)


# Who saves, and what becomes of an error.


def try_to_save(*arguments):
    try:
        save(*arguments)
    except OSError as error:
        on_error(error)
        return False
    return True


def on_error(error):
    raise error


def on_error__errors__logged(error):
    print("no checkpoint this time", flush=True)


def on_error__errors__swallowed(error):
    pass


def run_saver(*arguments):
    return try_to_save(*arguments)


def run_saver__saver__thread(*arguments):
    import threading

    outcome = []
    thread = threading.Thread(target=lambda: outcome.append(try_to_save(*arguments)))
    thread.start()
    thread.join()
    return outcome == [True]


def run_saver__saver__child(*arguments):
    if not (child := os.fork()):
        status = 1
        try:
            status = 0 if try_to_save(*arguments) else 2
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status not in (0, 2):
        sys.exit("the saver died")
    return status == 0
