"""The extension that shows a running trainer's values to a FetchHandlerMonitor."""

from typing import Any

from trainref.arguments import check_type
from trainref.static import Scope
from trainref.static.scope import Publication
from trainref.training.extension import Extension
from trainref.training.trainer import Trainer


class Publisher(Extension):
    """Puts in `scope` the model's state by key, each reported value by name, "iteration" and "epoch".

    The scope refers to the live tensors, so nothing is copied until a monitor asks. Then the variables that
    it watches are copied at the end of the next step, all at once. A value that is not reported at every
    step stays as it was last reported. The keys of a model other than "main" start with "name/".
    """

    name = "publisher"
    priority = 0  # after the extensions that report or change something
    _leaves_updater_alone = True

    def __init__(self, scope: Scope) -> None:
        check_type("scope", scope, Scope)
        self._scope = scope
        self._values: dict[str, Any] = {}

    def initialize(self, trainer: Trainer) -> None:
        self._values = {
            key if name == "main" else f"{name}/{key}": tensor
            for name, model in trainer.updater.models.items()
            for key, tensor in model.state_dict().items()
        }
        self._observe(trainer)
        self._publication = Publication(self._scope, self._values)

    def _observe(self, trainer: Trainer) -> None:
        state = trainer.updater.state
        self._values.update(trainer.observation, iteration=state.iteration, epoch=state.epoch)

    def __call__(self, trainer: Trainer) -> None:
        self._publication.publish(self._values)

    def finalize(self, trainer: Trainer) -> None:
        if trainer._in_update:
            # The step failed halfway, so the live tensors may belong to no step at all.
            self._publication.close(dict.fromkeys(self._values))
        else:
            self._observe(trainer)
            self._publication.close(self._values)
