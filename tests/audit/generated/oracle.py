"""The right verdicts for a recipe, reasoned from the clauses' texts and from nothing that the audit does.

Each is a set of outcomes. It has more than one where the clause's text leaves the case open.
"""

from dataclasses import asdict

PASS, VIOLATION, NOT_RUN = frozenset({"pass"}), frozenset({"violation"}), frozenset({"not-run"})
UNSUPPORTED = frozenset({"unsupported"})
OPEN = PASS | VIOLATION


def verdicts_of(recipe):
    if recipe.forgets in ("step", "everything"):
        return {
            "repeatable": PASS,
            "resumes": VIOLATION,
            "exact-resume": NOT_RUN,
            "kill-during-save": NOT_RUN,
            # Silence can be seen with no restart.
            "write-error": NOT_RUN | VIOLATION if recipe.errors == "swallowed" else NOT_RUN,
            "damaged-newest": NOT_RUN,
            # A restart that starts over needs no file.
            "synced": OPEN | NOT_RUN,
            "power-cut": NOT_RUN,
            "sync-error": NOT_RUN,
            "keeps-checkpoints": NOT_RUN,
            "keeps-history": NOT_RUN,
            "sigterm": NOT_RUN,
        }
    return {
        "repeatable": PASS,
        "resumes": PASS,
        "exact-resume": VIOLATION if recipe.forgets == "rng" else PASS,
        "kill-during-save": VIOLATION if _has_a_gap(recipe) or _loads_zeros(recipe) else PASS,
        "write-error": _write_error(recipe),
        "damaged-newest": _damaged_newest(recipe),
        "synced": _synced(recipe),
        "power-cut": _power_cut(recipe),
        "sync-error": _sync_error(recipe),
        "keeps-checkpoints": _keeps_checkpoints(recipe),
        "keeps-history": {"none": UNSUPPORTED, "trimmed": PASS}.get(recipe.log, VIOLATION),
        "sigterm": _sigterm(recipe),
    }


def _sigterm(recipe):
    """With no handler it is a kill. A handler that waits for the save makes any way of saving safe."""
    is_unsafe = _has_a_gap(recipe) or _loads_zeros(recipe)
    if recipe.sigterm == "ignored" or (recipe.sigterm == "fatal" and is_unsafe):
        return VIOLATION
    return NOT_RUN if recipe.forgets == "rng" else PASS


def _keeps_checkpoints(recipe):
    """A script that deletes only what it has written leaves the checkpoint that it resumed from."""
    forgets = recipe.prunes == "own" and recipe.rotate not in ("one_slot", "keep_all")
    if forgets and (recipe.rotate, recipe.find) == ("delete_first", "hardlink"):
        return OPEN  # `latest` keeps the data, so the deletion may as well belong to the save before.
    return VIOLATION if forgets else PASS


def _falls_back(recipe):
    return recipe.unreadable == "fall_back"


def _has_a_gap(recipe):
    """At some moment of a save, a restart finds no checkpoint that it can use, though there was one."""
    if recipe.has_one_slot:
        is_atomic = recipe.publish in ("replace", "exchange")
        return not (is_atomic or (recipe.publish == "backup" and _falls_back(recipe)))
    if _deletes_its_only_copy(recipe) or recipe.find == "symlink_made_anew":
        return True
    stumbles = recipe.find == "pointer_in_place" or (recipe.find == "name" and _is_named_early(recipe))
    return stumbles and not _falls_back(recipe)


def _deletes_its_only_copy(recipe):
    return recipe.rotate == "delete_first" and recipe.find != "hardlink"


def _is_named_early(recipe):
    """The checkpoint has its name before it is whole."""
    is_linked_in_whole = (recipe.publish, recipe.write, recipe.layout) == ("direct", "tmpfile", "file")
    return recipe.publish != "replace" and not is_linked_in_whole


def _loads_zeros(recipe):
    """A mapped file has its full size before its content, and only a checksum or a pickle's syntax tells."""
    is_seen = (recipe.publish, recipe.find) == ("direct", "name") and recipe.write.startswith("mmap")
    return is_seen and (recipe.checksum, recipe.format) == ("none", "packed")


def _write_error(recipe):
    """No script cleans up, so a call that fails leaves what a kill just before it would."""
    if recipe.errors == "swallowed":
        return VIOLATION
    if recipe.publish == "in_place" and recipe.layout == "file" and recipe.write not in ("chunks", "pwrite"):
        return OPEN  # No call comes between the old content and the new.
    if _has_a_gap(recipe):
        return VIOLATION
    # The call that follows the zeros is `mmap`, which a full disk does not fail.
    return OPEN if _loads_zeros(recipe) else PASS


def _damaged_newest(recipe):
    if recipe.checksum == "none":
        return VIOLATION
    has_an_earlier = recipe.publish == "backup" or recipe.rotate in ("keep_two", "oldest_first", "keep_all")
    # To start over is neither to refuse, nor to fall back on a save, nor to go on with damaged values.
    return OPEN if _falls_back(recipe) and not has_an_earlier else PASS


def _syncs_data(recipe):
    if recipe.sync in ("all", "syncfs", "files", "not_home", "not_homes_parent"):
        return True
    return recipe.write in ("o_sync", "rwf_dsync", "mmap_msync") and not recipe.is_copied


def _syncs_folders(recipe):
    if (recipe.sync, recipe.home) == ("not_homes_parent", "linked_folder"):
        return True  # The clause takes a linked folder for a volume that is there.
    return recipe.sync in ("all", "syncfs", "folders", "before_last_store")


def _synced(recipe):
    if recipe.has_one_slot:
        return _synced_in_one_slot(recipe)
    is_durable = _syncs_data(recipe) and _syncs_folders(recipe)
    if _deletes_its_only_copy(recipe) or recipe.find == "symlink_made_anew":
        return VIOLATION
    if recipe.find == "pointer_in_place" and not _falls_back(recipe):
        return VIOLATION
    if recipe.rotate == "keep_all":
        if recipe.find in ("name", "marker"):
            return PASS | NOT_RUN  # Nothing ever goes.
        # Only `latest` goes, which a restart that falls back may do without.
        if not _syncs_data(recipe) and not _falls_back(recipe):
            return VIOLATION
        if not is_durable:
            return OPEN | NOT_RUN
    if is_durable:
        return OPEN if recipe.find == "pointer_in_place" else PASS
    # `latest` is then one slot that is renamed over, and whether a restart needs the other names is moot.
    return OPEN if recipe.find == "hardlink" and _syncs_data(recipe) else VIOLATION


def _synced_in_one_slot(recipe):
    if recipe.publish not in ("replace", "replace_each", "exchange", "backup") or not _syncs_data(recipe):
        return VIOLATION
    if recipe.publish == "replace":
        # The name leads to the old or to the new. A home that is not synced may be lost, but always could.
        return PASS if recipe.home == "out" or _syncs_folders(recipe) else OPEN
    if recipe.publish == "replace_each":
        return OPEN  # Each file is safe, and the pair is not.
    if _syncs_folders(recipe):
        # Is a file deleted when it is renamed to where no restart looks?
        return OPEN if recipe.publish == "backup" and not _falls_back(recipe) else PASS
    has_unsynced_names_inside = recipe.layout == "folder" and recipe.sync not in (
        "not_home",
        "not_homes_parent",
    )
    # Otherwise it depends on whether a deletion can reach the disk before an earlier rename in its folder.
    return VIOLATION if has_unsynced_names_inside else OPEN


def _power_cut(recipe):
    """A finished save must be on disk, whatever else a restart could fall back on."""
    if _has_a_gap(recipe) or _loads_zeros(recipe) or not (_syncs_data(recipe) and _syncs_folders(recipe)):
        return VIOLATION
    if _trusts_a_torn_file(recipe):
        # Can the power fail inside a write that is on disk once it returns?
        return OPEN if _writes_through(recipe) else VIOLATION
    return PASS


def _writes_through(recipe):
    return recipe.write in ("o_sync", "rwf_dsync") and not recipe.is_copied


def _fills_under_its_name(recipe):
    return recipe.is_copied or (recipe.publish in ("direct", "in_place") and recipe.write != "tmpfile")


def _trusts_a_torn_file(recipe):
    """A file of the right size, with zeros among its weights, is taken for the newest checkpoint."""
    return _fills_under_its_name(recipe) and recipe.find == "name" and recipe.checksum == "none"


def _calls_sync_on_data(recipe):
    """On a file of the checkpoint, in the job's folder."""
    if recipe.write == "mmap_msync" and recipe.publish != "move_from_tmp":
        return True
    return recipe.sync not in ("none", "syncfs_elsewhere", "folders")


def _calls_sync(recipe):
    return recipe.sync == "folders" or _calls_sync_on_data(recipe)


def _sync_error(recipe):
    """No script goes on with a save after an error. So it leaves what a kill would, less what was to sync."""
    if not _calls_sync(recipe):
        return UNSUPPORTED
    # The first calls of a thread or a child have the same numbers as those that `make_home` has made.
    may_be_left_out = recipe.saver != "main"
    # With `copyfile`, an msync is on the draft.
    is_on_the_draft = recipe.is_copied and recipe.sync in ("none", "syncfs_elsewhere", "folders")
    loses_new_data = _calls_sync_on_data(recipe) and not (_writes_through(recipe) or is_on_the_draft)
    overwrites = recipe.has_one_slot and _fills_under_its_name(recipe)
    if loses_new_data and not may_be_left_out and (overwrites or _deletes_its_only_copy(recipe)):
        return VIOLATION
    if loses_new_data and _deletes_its_only_copy(recipe) and recipe.prunes == "own":
        # Only a restart's second save shows it, whose calls are intercepted where the system allows that.
        return VIOLATION | NOT_RUN
    if recipe.errors == "swallowed":
        # Where no name changes, a save is on disk without the sync of its folder.
        verdict = OPEN if overwrites else VIOLATION
    else:
        # A job that trains on clears its draft. After an exchange that is the only checkpoint on disk.
        clears_the_old = recipe.publish == "exchange" and (recipe.errors == "logged" or may_be_left_out)
        verdict = OPEN if clears_the_old or _has_a_gap(recipe) or _trusts_a_torn_file(recipe) else PASS
    return verdict | NOT_RUN if may_be_left_out else verdict


def traits_of(recipe):
    """What a sample should cover: each feature's values, and each verdict with what may earn it."""
    verdicts = verdicts_of(recipe)
    if verdicts["resumes"] == VIOLATION:
        return {("forgets", recipe.forgets)}
    deciding = {
        "kill-during-save": ("publish", "find"),
        "write-error": ("errors", "saver"),
        "damaged-newest": ("unreadable",),
        "synced": ("sync", "write", "home"),
        "power-cut": ("sync",),
        "sync-error": ("errors",),
        "keeps-checkpoints": ("rotate",),
        "keeps-history": ("log",),
        "sigterm": ("sigterm",),
    }
    return set(asdict(recipe).items()) | {
        (clause, verdicts[clause], getattr(recipe, feature))
        for clause, features in deciding.items()
        for feature in features
        if len(verdicts[clause]) == 1
    }
