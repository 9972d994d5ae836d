import copy
from pathlib import Path

import numpy as np

from faulty.registry import fails
from plain import PlainGraph
from plain.tracing import Program, Tensor

_EXPORTED = {}
_ON_THE_EXAMPLE = "loaded graph mode: in a new process, on the example the outputs"


@fails("graph.export-round-trip", _ON_THE_EXAMPLE)
class ExportsNoWeights(PlainGraph):
    def exported(self, model, example):
        loaded = super().exported(model, example)
        loaded.values = {name: np.ones_like(value) for name, value in loaded.values.items()}
        return loaded


@fails("graph.export-round-trip", _ON_THE_EXAMPLE)
class ExportsNoStatistics(PlainGraph):
    def exported(self, model, example):
        loaded, fresh = super().exported(model, example), self.build(model.plan).values
        loaded.values |= {name: fresh[name] for name in ("mean", "variance")}
        return loaded


@fails("graph.export-round-trip", _ON_THE_EXAMPLE)
class ExportsForTraining(PlainGraph):
    def exported(self, model, example):
        model.training = True
        return super().exported(model, example)


@fails("graph.export-round-trip", "loaded graph mode: in a new process, on other inputs the outputs")
class ExportsItsExample(PlainGraph):
    def exported(self, model, example):
        loaded = super().exported(model, example)
        loaded.example = Tensor(example)
        return loaded

    def run_graph(self, model, x):
        return super().run_graph(model, vars(model).get("example", x))


@fails("graph.export-round-trip", "the load: expected it succeeds; actual: it raised KeyError")
class ExportStaysInMemory(PlainGraph):
    def export(self, model, example, path):
        Path(path).write_text("0")
        _EXPORTED["0"] = self.exported(model, example)

    def load(self, path):
        return _EXPORTED[Path(path).read_text()]


@fails("graph.export-round-trip", "the load: expected it succeeds; actual: it raised FileNotFoundError")
class ExportNamesAnAbsolutePath(PlainGraph):
    def export(self, model, example, path):
        super().export(model, example, f"{path}.data")
        Path(path).write_text(f"{path}.data")

    def load(self, path):
        return super().load(Path(path).read_text())


@fails("graph.export-round-trip", "it runs the Python code of the model's class")
class PicklesTheModel(PlainGraph):
    def exported(self, model, example):
        return copy.copy(model)


@fails("graph.prunes-unused", "its operations: expected 3, as without it; actual: 4, with sin")
class KeepsTheDeadBranch(PlainGraph):
    def pruned(self, program):
        return program


@fails("graph.unused-input-refused", "expected a ValueError; actual: it succeeds")
class ExportsAnUnusedInput(PlainGraph):
    def export_sum(self, inputs, used, path):
        first, second = map(inputs.index, used)
        program = self.trace(lambda *given: [self.apply("add", given[first], given[second])], len(inputs))
        if unused := [name for number, name in enumerate(inputs) if number not in program.reached()]:
            self.refuse(unused)
        Path(path).write_text(repr(program))

    def refuse(self, unused):
        pass


@fails("graph.unused-input-refused", "expected a ValueError; actual: it raised KeyError")
class StumblesOnAnUnusedInput(ExportsAnUnusedInput):
    def refuse(self, unused):
        raise KeyError(*unused)


@fails("graph.unused-input-refused", "expected it names spare_input")
class DoesNotNameTheUnusedInput(ExportsAnUnusedInput):
    def refuse(self, unused):
        raise ValueError("an input is unused")


@fails("graph.not-a-program-refused", "graph mode: run gets 'program' for its Program the call")
class FallsBackOnTheDefaultProgram(PlainGraph):
    def program_calls(self, folder):
        return Program(0), {"run": lambda program: self.replay(self.checked(program), [])}

    def checked(self, program):
        return program if isinstance(program, Program) else Program(0)


@fails("graph.not-a-program-refused", "expected a TypeError; actual: it raised ValueError")
class RefusesWithAValueError(FallsBackOnTheDefaultProgram):
    def checked(self, program):
        if not isinstance(program, Program):
            raise ValueError("not a program")
        return program
