"""What to do about lost state."""

from trainconform.audit.steps.findings import Finding, Saved

_GETTERS = {
    "Python's global generator": "random.getstate()",
    "NumPy's global generator": "numpy.random.get_state()",
    "PyTorch's global generator": "torch.get_rng_state()",
    "PyTorch's CUDA generator": "torch.cuda.get_rng_state()",
    "trainref's global generator": "trainref.get_rng_state()",
}
_FIXED = {
    "mode": "call train() again after each evaluation",
    "gradients": "save only just after an optimizer step, or also save each .grad and the count of batches",
    "extra draws": "restore the generator just before the next step, and give the data loader a generator of "
    "its own that is seeded from the epoch",
    "generators": "save the state of each of these generators, and load it",
    "position": "save the position in the data, and go on from there",
    "batch": "save all that decides the batches: the epoch, the position in it, and the state of the shuffle",
    "replay": "save the number of steps that are done, and go on with the next",
    "finished": "do not train if the checkpoint is from the last step",
    "count": "save all that decides when training ends, such as the step and an early stopper's count",
}
_BY_LOOP = {
    "lightning": "with Lightning, save in on_save_checkpoint(), and load in on_load_checkpoint()",
    "transformers": "with the Trainer, save in a TrainerCallback's on_save(), and load before train()",
    "accelerate": "with Accelerate, pass an object that has state_dict() and load_state_dict() to "
    "accelerator.register_for_checkpointing()",
}


def advice(finding: Finding) -> str:
    if finding.kind in _FIXED:
        return _FIXED[finding.kind]
    state = _state_of(finding)
    if finding.kind == "generator" and finding.saved == Saved.NOT_LOADED:
        return "it is in the checkpoint: load it just before the next step, with no other draw in between"
    return {
        Saved.NO: f"it is not in the checkpoint: save {state}, and load it",
        Saved.NOT_LOADED: "it is in the checkpoint: load it, and let nothing reset it afterwards",
        Saved.AT_ANOTHER_TIME: "the checkpoint holds the restart's value: update it before saving, not after",
        Saved.UNKNOWN: f"save {state}, and load it",
    }[finding.saved]


def for_loop(loop: str, findings: list[Finding]) -> str:
    """How to save more, where a library writes the checkpoint."""
    needs_saving = any(x.kind not in _FIXED and x.saved in (Saved.NO, Saved.UNKNOWN) for x in findings)
    return _BY_LOOP.get(loop, "") if needs_saving else ""


def _state_of(finding: Finding) -> str:
    if finding.name in _GETTERS:
        return _GETTERS[finding.name]
    if not finding.is_variable or finding.holder is None:
        return "its state"
    if finding.kind == "generator":
        return f"{finding.name}.{finding.holder.getter}"
    return finding.name if finding.kind == "copy" else f"{finding.name}.state_dict()"
