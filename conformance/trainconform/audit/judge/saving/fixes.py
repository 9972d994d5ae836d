"""The fix for each kind of fault, by whose code made the operation. docs/audit-fixes.md has them in full."""

from trainconform.audit.judge.saving.defects import Flaw
from trainconform.audit.judge.saving.origins import Framework, Origin

_GUIDE = "docs/audit-fixes.md"
# These write to the path or the file that the script gives them.
_SERIALIZERS = ("torch", "numpy", "safetensors", "h5py", "paddle", "joblib")

_ATOMIC_WRITE = """
    with open(temporary, "wb") as file:
        {write}
        file.flush()
        os.fsync(file.fileno())
    os.replace(temporary, path)
    folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)"""

_OWN_CODE = {
    Flaw.FINAL_NAME: f"""\
Write to a temporary name in the same folder, which a restart ignores,
and then rename it:{_ATOMIC_WRITE}""",
    Flaw.COPIED: f"""\
Put the temporary file in the checkpoint's own folder, and rename it with
os.replace, which never copies:{_ATOMIC_WRITE}""",
    Flaw.RENAMED_EARLY: f"Flush and fsync the file before renaming it:{_ATOMIC_WRITE}",
    Flaw.IN_PARTS: """\
Make the whole checkpoint appear in one step. Write all of it to one temporary
file or folder that a restart ignores, fsync it, and rename it. A folder needs
a new name in each save.""",
    Flaw.DRAFT_PICKED: """\
Give temporary files and folders a name that the search for a checkpoint
cannot match, and delete any that are left over before saving again.""",
    Flaw.DELETED_EARLY: """\
Delete the old checkpoint last, once the new one is complete, synced and in
place. os.replace needs no deletion before it. A folder needs a new name in
each save.""",
    Flaw.HALF_DELETED: "Before deleting an old folder, rename it to a name that a restart ignores.",
    Flaw.DANGLING: """\
Finish the new checkpoint, then switch the link or pointer to it with
os.replace, and only then delete the old checkpoint.""",
    Flaw.LINK_GAP: """\
Replace the link in one step:
    Path(temporary).unlink(missing_ok=True)
    os.symlink(target, temporary)
    os.replace(temporary, link)""",
    Flaw.WRONG_NEWEST: """\
Pick the newest checkpoint by its step, and compare steps as numbers: as text,
9 comes after 10.""",
    Flaw.STALE_LINK: """\
Save the current state each time, also when it is not the best, and point the
link to that.""",
    Flaw.SWALLOWED: """\
Let the error end the job, or log it. If a thread or a child process saves,
check how it ended: call future.result(), or test its exit code.""",
    Flaw.GOES_ON: """\
Once an operation has failed, skip the rest of the save. Rename, link and
delete only after success, not in a `finally` or after an `except`.""",
    Flaw.FILE_UNSYNCED: """\
Sync each new file, before any rename:
    file.flush()
    os.fsync(file.fileno())
Then fsync the folder that holds the new name, before deleting an old
checkpoint or training on.""",
    Flaw.FOLDER_UNSYNCED: """\
Before deleting an old checkpoint or training on, sync the folder that holds
the new name:
    descriptor = os.open(folder, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)""",
    Flaw.SIDE_FILE_UNSYNCED: """\
Sync that file and its folder before each save. Or let a restart cope if the
file is missing, cut short or full of zeros.""",
    Flaw.SYNC_SWALLOWED: """\
Let the error end the job, or log it and skip the rest of the save. Ignore only
EINVAL, from a filesystem that cannot sync a folder.""",
    Flaw.SYNC_RETRIED: """\
Linux drops the data when fsync fails, and a second call then succeeds. Write
the file again from the start, or give up that save and report it.""",
    Flaw.SYNCED_LATE: f"""\
Sync the new checkpoint under a temporary name, so that a failure leaves the
old one in place:{_ATOMIC_WRITE}""",
    Flaw.UNVERIFIED: """\
Save a checksum with the checkpoint, and verify it before loading. On a
mismatch, stop or load an earlier checkpoint: a warning is not enough.""",
    Flaw.UNVERIFIED_ZIP: """\
torch.save writes checksums, but torch.load does not verify them. Do so first:
    if member := zipfile.ZipFile(path).testzip():
        raise ValueError(f"{path} is corrupted, in {member}")""",
    Flaw.MIXED: f"""\
Save each step into a new folder, so that no rank overwrites the last
checkpoint. After a barrier, let one rank commit the folder, and only then
delete the old one. On a restart, all ranks take the newest committed folder.
See {_GUIDE}#several-ranks""",
    Flaw.STALE_SHARD: f"""\
Record each shard's checksum when the save is committed, and verify them all
before loading. Or store the step in each shard, and compare it across ranks.
See {_GUIDE}#several-ranks""",
    Flaw.NO_BARRIER: f"""\
Commit a save, and delete the old one, only once every rank has written and
synced its shard: put a barrier between the two.
See {_GUIDE}#several-ranks""",
    Flaw.LIVE_STATE: f"""\
Copy the state before training goes on, and give the background writer that
copy. A state_dict() only refers to the live tensors.
See {_GUIDE}#several-ranks""",
    Flaw.LEFT_WAITING: f"""\
End the whole job when one rank fails. With mpi4py, an uncaught exception does
not, unless the script is started as `python -m mpi4py train.py`.
See {_GUIDE}#several-ranks""",
    Flaw.RANKS_DISAGREE: f"""\
Decide together: each rank verifies its shard, the ranks share the outcome, as
with an all-reduce, and all of them then stop or load the same earlier save.
See {_GUIDE}#several-ranks""",
}

_PLUGIN = """
Copy SafeCheckpointIO from examples/audit/lightning_after.py, and use it:
    Trainer(plugins=[SafeCheckpointIO()])"""
_ONE_FILE = """
Drop save_last, and keep the newest state in one real file, which
SafeCheckpointIO from examples/audit/lightning_after.py replaces safely:
    last = ModelCheckpoint(folder, "last", enable_version_counter=False)
    Trainer(callbacks=[last], plugins=[SafeCheckpointIO()])
For the best model, add a second ModelCheckpoint."""

_LIGHTNING = {
    Flaw.COPIED: f"Lightning writes to TMPDIR, which need not be on the checkpoint's filesystem.{_PLUGIN}",
    Flaw.FINAL_NAME: f"Lightning does not replace this file in one step.{_PLUGIN}",
    Flaw.FILE_UNSYNCED: f"Lightning never calls fsync.{_PLUGIN}",
    Flaw.FOLDER_UNSYNCED: f"Lightning never calls fsync.{_PLUGIN}",
    Flaw.SWALLOWED: f"Lightning ignores a PermissionError in a save.{_PLUGIN}",
    Flaw.GOES_ON: f"Lightning ignores a PermissionError in a save.{_PLUGIN}",
    Flaw.UNVERIFIED: f"Lightning does not verify a checkpoint's checksums.{_PLUGIN}",
    Flaw.DANGLING: f"Lightning deletes the old file before it moves the link.{_ONE_FILE}",
    Flaw.LINK_GAP: f"Lightning deletes the link before it makes the new one.{_ONE_FILE}",
    Flaw.DELETED_EARLY: f"Lightning deletes the old file before its save is complete.{_ONE_FILE}",
    Flaw.STALE_LINK: f'save_last="link" points to the last file saved, which may be an old best.{_ONE_FILE}',
}

_COMMITS = {
    Framework.TRAINER: f"""\
The Trainer {{habit}}.
Copy examples/audit/safe_folders.py, drop save_total_limit, and resume only
from a folder that was committed:
    class Commit(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            PartialState().wait_for_everyone()
            if args.should_save:
                commit(out, state.global_step, best=state.best_model_checkpoint)
    trainer.add_callback(Commit())
    trainer.train(resume_from_checkpoint=newest(out))
It is not enough that trainer_state.json exists: a kill can leave it empty.
See {_GUIDE}#transformers-trainer""",
    Framework.ACCELERATE: f"""\
Accelerate {{habit}}.
Copy examples/audit/safe_folders.py, drop automatic_checkpoint_naming, and
commit each folder:
    accelerator.save_state(out / f"checkpoint-{{step}}")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        commit(out, step, keep=2)
Resume only from a folder that was committed:
    if folder := newest(out):
        accelerator.load_state(folder)
See {_GUIDE}#accelerate""",
}
_FOLDER_HABITS = {
    Flaw.FINAL_NAME: "fills a checkpoint's folder under its final name",
    Flaw.IN_PARTS: "fills a checkpoint's folder under its final name",
    Flaw.DRAFT_PICKED: "can leave temporary files in a checkpoint's folder",
    Flaw.DELETED_EARLY: "deletes the old checkpoint before the new one is safe",
    Flaw.HALF_DELETED: "deletes an old checkpoint file by file",
    Flaw.FILE_UNSYNCED: "never calls fsync",
    Flaw.FOLDER_UNSYNCED: "never calls fsync",
    Flaw.UNVERIFIED: "verifies no checksum",
}


def _takes_a_plugin(origin: Origin) -> bool:
    """Lightning's sharded strategies write folders of their own, and do not use a CheckpointIO."""
    is_link = origin.libraries[0].file.endswith("/model_checkpoint.py")
    return is_link or any("/plugins/io/" in each.file for each in origin.libraries)


def fix_for(flaw: Flaw, origin: Origin) -> str:
    framework, package = origin.framework, origin.package
    if framework == Framework.LIGHTNING and flaw in _LIGHTNING and _takes_a_plugin(origin):
        return f"{_LIGHTNING[flaw]}\nSee {_GUIDE}#lightning"
    if framework in _COMMITS and flaw in _FOLDER_HABITS:
        return _COMMITS[framework].replace("{habit}", _FOLDER_HABITS[flaw])
    write = "torch.save(state, file)" if package == "torch" else "...  # write it here"
    fix = _OWN_CODE.get(flaw, "").replace("{write}", write)
    if flaw in (Flaw.WRONG_NEWEST, Flaw.SWALLOWED, Flaw.SYNC_SWALLOWED) or _GUIDE in fix:
        return fix
    if package and package not in _SERIALIZERS:
        return f"{fix}\n{package} makes this operation, so you may need a callback or a subclass."
    return fix if origin.script else f"{fix}\nIf a framework does this for you, see {_GUIDE}."
