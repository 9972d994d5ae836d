"""Finds the file operation that makes a save unsafe."""

from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.record.baseline import Baseline
from trainconform.faults.history import Kind
from trainconform.faults.kills import KillPoint


def of_unsafe_point(baseline: Baseline, save: Save, point: KillPoint) -> str:
    history, family = baseline.history, baseline.layout.names.family
    needed, state = save.needed(baseline.layout), point.state_in(history)
    unfinished = [each for each in needed if (each.finished, True) > point.order[:2]]
    for operation in history.operations[save.first : point.index + 1]:
        if operation.kind == Kind.REMOVE and family(operation.name) in {each.family for each in unfinished}:
            return f"{operation.name} is deleted before the new checkpoint is complete"
    copied = {each.name for each in history.operations[save.first : save.last] if each.error == "EXDEV"}
    for file in unfinished:
        name, version = file.name, file.version
        if version.first_op <= point.index and name in state and state[name].node == version.node:
            if name in copied:
                return f"{name} is moved in from another filesystem, which copies it under its final name"
            how = "overwritten in place" if version.base.size else "written under its final name"
            return f"{name} is {how}, so a restart finds it unfinished"
    if unfinished and (done := [each for each in needed if each not in unfinished]):
        return (
            f"the checkpoint spans several files: {done[0].name} is new, and {unfinished[0].name} is not yet"
        )
    added = [name for name in state if name not in history.state_after(save.first - 1)]
    return f"the restart cannot handle the unfinished {added[0]}" if added and unfinished else ""
