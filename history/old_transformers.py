"""Makes the adapter's trainer work on transformers 4.31 to 4.45."""

from trainconform.adapters.transformers import TransformersBackend, arguments  # noqa: F401

_TrainingArguments = arguments.TrainingArguments
_OLD_NAMES = {"eval_strategy": "evaluation_strategy", "use_cpu": "no_cuda"}


def _with_old_names(**settings):
    del settings["train_sampling_strategy"]  # these releases always shuffle
    return _TrainingArguments(**{_OLD_NAMES.get(name, name): value for name, value in settings.items()})


arguments.TrainingArguments = _with_old_names
