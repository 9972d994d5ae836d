"""All that an adapter may leave out: the key by which it says why, and the plain name that a result uses."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Feature:
    name: str
    """It must read well after "lacks" and "does not cover"."""
    owner: str
    """The class of the protocol that has the members."""
    members: tuple[str, ...]
    """One optional field of a plan, or methods that go together."""

    @property
    def is_field(self) -> bool:
        return self.owner.endswith("Plan")

    @property
    def api(self) -> str:
        return ", ".join(f"{self.owner}.{member}" for member in self.members)


def _of(prefix: str, owner: str, names: dict[str, str]) -> dict[str, Feature]:
    """Methods that go together have the key of the first."""
    return {
        prefix + members.split()[0]: Feature(name, owner, tuple(members.split()))
        for members, name in names.items()
    }


_BACKEND = {
    "trainer": "model training",
    "state": "models with state dicts",
    "loader": "data loading",
    "monitor": "a thread that watches a running job's variables",
    "tensor": "tensor operations",
    "parallel": "training on several ranks",
    "graph": "graph mode and export",
    "text": "a BERT tokenizer",
    "stores": "checkpoints on an object store",
}
_PLAN = {
    "epochs": "a limit in epochs",
    "endless": "training on an endless iterator",
    "save_every": "periodic checkpoints",
    "keep": "a limit on the number of checkpoints",
    "resume": "resuming from a checkpoint",
    "keep_best": "tracking of the best checkpoint",
    "save_on_error": "checkpoints on errors",
    "background": "background saves",
    "log": "a log file of metrics",
    "hooks": "periodic hooks",
    "cleanup": "hooks that clean up after an error",
    "shuffle": "shuffled training data",
    "workers": "training with loader workers",
    "dropout": "training with dropout",
    "halve_every": "learning-rate schedules",
    "accumulate": "gradient accumulation",
    "graph": "training in graph mode",
    "precision": "mixed precision",
    "loss_scale": "dynamic loss scaling",
    "average": "a moving average of the weights",
    "patience": "early stopping",
}
_TRAINER = {
    "snapshots weights": "finding and reading checkpoints",
    "logs": "reading the log",
}
_STATE = {
    "build_half": "training half-precision parameters",
    "overwrite": "writing to a tensor in place",
    "save load": "saving a state dict to a file",
    "save_model load_model": "saving a whole model",
    "optimizer step": "optimizers",
    "get_optimizer_state set_optimizer_state": "saving an optimizer's state",
    "joint_optimizer": "one optimizer for several models",
    "capture outputs": "the state of a model in graph mode",
    "wrap": "a data-parallel wrapper for a model",
    "parameter_list parameter square_gradients": "parameter lists",
    "captured_square_gradients": "parameter lists in graph mode",
}
_LOADER_PLAN = {
    "workers": "loader workers",
    "shuffle": "shuffling",
    "drop_last": "dropping a short last batch",
    "ranks": "dividing the data among ranks",
    "batches": "a list as the batch sampler",
    "buffer_size": "resumable shuffled streams",
    "saved_workers": "loader state that survives a new worker count",
}
_LOADER = {
    "build_stream": "user-defined iterable datasets",
    "build_sharded": "resumable sharded streams",
    "draw": "a global random generator",
    "worker": "telling a dataset which worker reads it",
    "get_state set_state": "saved loader state",
    "autotune workers": "automatic tuning of the number of loader workers",
    "set_config": "Paddle's autotune.set_config",
}
_TENSOR = {
    "fill": "filling a tensor in place",
    "view": "views of a tensor",
    "start_copy host_buffer peek wait": "an asynchronous copy of row ranges to the host",
}
_REPLICA_PLAN = {
    "sharded": "a sharded optimizer",
    "groups": "parameter groups on several ranks",
    "clip_norm": "gradient clipping on several ranks",
    "accumulate": "gradient accumulation on several ranks",
    "unused": "parameters that go unused on some ranks",
}
_PARALLEL = {
    "launch_command": "a launcher for the ranks",
    "set_timeout": "a timeout for a rank that hangs",
    "save load": "saving sharded state",
    "minimize": "Paddle's optimizer.minimize",
    "trainer": "whole training jobs on several ranks",
}
_GRAPH_PLAN = {
    "dropout": "dropout in graph mode",
    "custom_gradient": "operators with a user's gradient",
    "dead_branch": "forward code with an unused result",
    "factor": "Python state in graph mode",
}
_GRAPH = {
    "set_training": "evaluation mode",
    "seed": "seeding dropout",
    "load_state": "loading state into a captured model",
    "assign": "writing to a captured model's weights",
    "forward_no_grad backward": "no-grad mode",
    "operators capture_function": "single operators in graph mode",
    "export load": "exporting a graph",
    "exported_operators": "listing an exported graph's operations",
    "export_sum": "exporting a graph with named inputs",
    "program_calls": "Paddle's static programs",
}
_TEXT = {
    "encode_batch": "padded batches of texts",
    "encode_words": "tokenizing a text that is already split into words",
}

FEATURES = {
    **_of("", "Backend", _BACKEND),
    **_of("trainer.", "Plan", _PLAN),
    **_of("trainer.", "TrainerPart", _TRAINER),
    **_of("state.", "StatePart", _STATE),
    **_of("loader.", "LoaderPlan", _LOADER_PLAN),
    **_of("loader.", "LoaderPart", _LOADER),
    **_of("monitor.", "MonitorPart", {"count": "watching variables while they are trained"}),
    **_of("tensor.", "TensorPart", _TENSOR),
    **_of("parallel.", "ReplicaPlan", _REPLICA_PLAN),
    **_of("parallel.", "ParallelPart", _PARALLEL),
    **_of("graph.", "GraphPlan", _GRAPH_PLAN),
    **_of("graph.", "GraphPart", _GRAPH),
    **_of("text.", "TextPart", _TEXT),
}
KEYS = {(each.owner, member): key for key, each in FEATURES.items() for member in each.members}
"""By class and member."""

# The trainer of the parallel part may lack what the other one has.
FEATURES |= {
    f"parallel.{key}": Feature(f"{each.name} on several ranks", each.owner, each.members)
    for key, each in FEATURES.items()
    if key.startswith("trainer.")
}
