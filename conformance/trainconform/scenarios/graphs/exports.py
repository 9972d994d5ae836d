"""Exports a graph part's model into a folder of its own, and loads it."""

from pathlib import Path

from trainconform.backend import GraphPart, GraphPlan
from trainconform.harness.expect import require
from trainconform.harness.verdict import scenario, under_test
from trainconform.scenarios.graphs.driver import COMPILER_SECONDS, ModelDriver, ModelMode
from trainconform.scenarios.graphs.values import batch


def path_in(folder: str) -> str:
    Path(folder).mkdir(exist_ok=True)
    return str(Path(folder, "model").absolute())


def export(model: ModelDriver, folder: str) -> None:
    example, _ = batch(model.plan, 0)
    with scenario(f"{ModelMode.GRAPH}: a model is exported"), under_test("the export", COMPILER_SECONDS):
        model.part.export(model.native, example, path_in(folder))


def load(part: GraphPart, plan: GraphPlan, folder: str) -> ModelDriver:
    with scenario(f"{ModelMode.LOADED}: the files are read"), under_test("the load", COMPILER_SECONDS):
        native = part.load(path_in(folder))
    require(native is not None, "load() must return the loaded model")
    return ModelDriver(part, ModelMode.LOADED, True, plan, native)


def export_and_load(part: GraphPart, plan: GraphPlan, folder: str) -> ModelDriver:
    model = ModelDriver.build(part, plan)
    model.evaluate()
    export(model, folder)
    return load(part, plan, folder)
