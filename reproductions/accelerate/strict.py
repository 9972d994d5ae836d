"""Accelerate 1.16.0's strict deviations, by clause: `python strict.py crash.bit-flip [CLAUSE ...]`.

It exits with 0 if each shows. Each core deviation has a script of its own.
"""

import contextlib
import logging.handlers
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, set_seed
from torch.utils.data import DataLoader, IterableDataset


def start(keep=None, seed=0):
    set_seed(seed)
    project = ProjectConfiguration(".", automatic_checkpoint_naming=True, total_limit=keep)
    accelerator = Accelerator(cpu=True, project_config=project)
    return accelerator, accelerator.prepare(torch.nn.Linear(4, 1))


def read(dataset, workers=0):
    accelerator, _ = start()
    return torch.cat(list(accelerator.prepare(DataLoader(dataset, 2, num_workers=workers)))).tolist()


class Draws:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(())


def rejected_load_changes_nothing():
    accelerator, model = start()
    Path("state").mkdir()
    torch.save({"weight": torch.full([1, 4], 7.0), "bias": torch.zeros(3)}, "state/pytorch_model.bin")
    return error_of(lambda: accelerator.load_state("state")) and (model.weight == 7).all()


def keeps_last_good():
    accelerator, model = start(keep=1)
    accelerator.save_state()
    model.weight.data.fill_(torch.nan)
    accelerator.save_state()
    model.weight.data.zero_()
    accelerator.load_state()
    return len(list(Path("checkpoints").iterdir())) == 1 and model.weight.isnan().all()


def draws_ignore_workers():
    return read(Draws(), 1) == read(Draws(), 1) != read(Draws(), 2)


def stream_not_duplicated():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    return sorted(read(Stream(), 2)) == [0, 0, 1, 1, 2, 2, 3, 3]


def no_short_epoch():
    class Stops(Draws):
        def __getitem__(self, index):
            if index == 5:
                raise StopIteration
            return index

    return read(Stops()) == [0, 1, 2, 3]


def random_state():
    accelerator, _ = start()
    loader = accelerator.prepare(DataLoader(Draws(), generator=torch.Generator()))
    straight = []
    for batch in loader:
        straight.append(batch.item())
        if len(straight) == 2:
            accelerator.save_state()
    accelerator.load_state()
    resumed = [batch.item() for batch in accelerator.skip_first_batches(loader, 2)]
    print(f"batch 3 drew {straight[2]}; after a restart it draws {resumed[0]}, as batch 4 did")
    return resumed[0] == straight[3]


def exact_mid_epoch():
    """The saved generator is past the epoch's shuffle, so the restart shuffles anew."""
    accelerator, _ = start()
    loader = accelerator.prepare(DataLoader(range(32), 2, shuffle=True))
    straight = []
    for batch in loader:
        straight.append(batch.tolist())
        if len(straight) == 2:
            accelerator.save_state()
            accelerator.wait_for_everyone()
    accelerator.load_state()
    resumed = [batch.tolist() for batch in accelerator.skip_first_batches(loader, 2)]
    return len(resumed) == len(straight[2:]) and resumed != straight[2:]


exact = exact_mid_epoch


def _one_rank(rank, case, results):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = torch.distributed.FileStore("store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    results.put(case())
    torch.distributed.barrier()


def on_two_ranks(case):
    # New processes, since an Accelerator's state is the process's.
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    ranks = [context.Process(target=_one_rank, args=(rank, case, results), daemon=True) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    shown = [results.get(timeout=300) for _ in ranks]
    for rank in ranks:
        rank.join()
    return all(shown)


def resume_per_rank():
    return on_two_ranks(exact_mid_epoch)


def _cut_second_ranks_generator():
    accelerator, _ = start()
    accelerator.save_state()
    due = torch.rand(())
    if accelerator.process_index == 1:
        os.truncate("checkpoints/checkpoint_0/random_states_1.pkl", 100)
    accelerator.wait_for_everyone()
    warnings = load_and_list_warnings(accelerator)
    return not warnings and bool(torch.rand(()) == due) == (accelerator.process_index == 0)


def damaged_shard():
    """Rank 0 gets its generator back, and rank 1 silently does not."""
    return on_two_ranks(_cut_second_ranks_generator)


def power_cut():
    """Python makes no sync, so a power cut may leave the finished save empty."""
    accelerator, _ = start(keep=1)
    with mock.patch.multiple(os, fsync=mock.DEFAULT, fdatasync=mock.DEFAULT, sync=mock.DEFAULT) as syncs:
        accelerator.save_state()
    os.truncate("checkpoints/checkpoint_0/model.safetensors", 0)
    return not any(sync.called for sync in syncs.values()) and error_of(accelerator.load_state)


def synced_before_delete():
    accelerator, _ = start(keep=1)
    accelerator.save_state()
    files = []
    accelerator.register_save_state_pre_hook(lambda *_: files.append(list(Path().glob("checkpoints/*/*"))))
    accelerator.save_state()
    return files == [[]]


def second_writer():
    (first, model), (second, other) = start(keep=2), start(keep=2, seed=1)
    first.save_state()
    second.project_configuration.iteration = 1
    for _ in range(4):
        second.save_state()
    first.save_state()
    first.load_state()
    return torch.equal(model.weight, other.weight)


def truncated_newest():
    accelerator, _ = start()
    accelerator.save_state()
    accelerator.save_state()
    os.truncate("checkpoints/checkpoint_1/model.safetensors", 100)
    return error_of(accelerator.load_state)


def bit_flip():
    accelerator, model = start()
    accelerator.save_state()
    weight, path = model.weight.detach().numpy().tobytes(), Path("checkpoints/checkpoint_0/model.safetensors")
    flipped = bytes([weight[0] ^ 1]) + weight[1:]
    path.write_bytes(path.read_bytes().replace(weight, flipped))
    accelerator.load_state()
    return model.weight.detach().numpy().tobytes() == flipped


def missing_part():
    accelerator, _ = start()
    accelerator.save_state()
    due = torch.rand(())
    Path("checkpoints/checkpoint_0/random_states_0.pkl").unlink()
    return not load_and_list_warnings(accelerator) and torch.rand(()) != due


def load_and_list_warnings(accelerator):
    warnings = logging.handlers.BufferingHandler(100)
    warnings.setLevel(logging.WARNING)
    logging.root.addHandler(warnings)
    accelerator.load_state()
    logging.root.removeHandler(warnings)
    return warnings.buffer


def error_of(action):
    try:
        action()
    except Exception as error:
        print(f"raised {error!r}")
        return error
    return None


def main():
    shown = []
    for clause in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            shown.append(globals()[clause.partition(".")[2].replace("-", "_")]())
        print(f"{clause}: {'reproduced' if shown[-1] else 'not reproduced'}", flush=True)
    return 0 if shown and all(shown) else 1


if __name__ == "__main__":
    sys.exit(main())
