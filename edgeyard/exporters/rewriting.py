"""The passes that an export applies, and finding the one to blame when verification fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from edgeyard.bundle import Tensors
from edgeyard.errors import CompileError, InputError, format_list
from edgeyard.exporters.sources.source import Source
from edgeyard.manifest import TaskSpec
from edgeyard.passes.core import cost
from edgeyard.passes.core.manager import PassManager
from edgeyard.passes.fold.constants import fold_constants
from edgeyard.passes.fold.folding import apply_folds
from edgeyard.passes.lower.camera import camera_inputs
from edgeyard.passes.lower.clean_up import clean_up
from edgeyard.passes.lower.lowering import apply_lowerings
from edgeyard.passes.lower.static_inputs import StaticSplit
from edgeyard.runtimes import emulator
from edgeyard.runtimes.target import SESSION, Target
from edgeyard.tasks.metrics import agreement
from edgeyard.verification.compare import Case

# An ONNX file holds 2 GiB, and verification runs in FP32.
MOST_PARAMETERS = 500_000_000


def keep_outputs(source: Source, wanted: Sequence[str]) -> Source:
    """The source with only these outputs, so that the heads used in training alone fall away."""
    if not wanted:
        return source
    names = {source.returned_as.get(name, name): name for name in source.evaluate(source.examples)}
    if unknown := [name for name in wanted if name not in names]:
        raise InputError(
            f"The model has no output {format_list(unknown)}. It has {format_list(names, 9)}."
        )
    kept = {names[name] for name in wanted}

    def capture() -> ir.Model:
        model = source.capture()
        model.graph.outputs[:] = [value for value in model.graph.outputs if value.name in kept]
        return model

    return replace(
        source,
        capture=capture,
        evaluate=lambda x: {name: y for name, y in source.evaluate(x).items() if name in kept},
    )


@dataclass(frozen=True)
class Recipe:
    task: TaskSpec | None
    static_inputs: Sequence[str]
    target: Target


class Rewriting:
    """A copy of the captured graph on its way through the passes."""

    def __init__(
        self, captured: ir.Model, recipe: Recipe, after_change: Callable[[str], None] | None = None
    ) -> None:
        if (parameters := cost.measure(captured.graph).parameters) > MOST_PARAMETERS:
            raise CompileError(
                f"The model has {parameters:,} parameters. The limit is {MOST_PARAMETERS:,}."
            )
        self.model, self.recipe = captured.clone(), recipe
        # Until its shapes are computed, the graph's size cannot be counted.
        PassManager(self.model).apply(fold_constants)
        self.manager = PassManager(self.model, after_change)
        self.static = StaticSplit(recipe.static_inputs)

    def run(self) -> "Rewriting":
        manager, recipe = self.manager, self.recipe
        if recipe.task:
            manager.apply(camera_inputs(recipe.task))
        manager.apply(self.static.mark)
        apply_folds(manager)
        if recipe.static_inputs:
            manager.apply(self.static.split)
        if self.static.model:
            apply_lowerings(PassManager(self.static.model), SESSION)
        apply_lowerings(manager, recipe.target)
        manager.apply(clean_up(recipe.target))
        return self

    def per_frame(self, feeds: Tensors) -> Tensors:
        """The inputs of the per-frame graph as it stands."""
        if self.static.model is None:
            return feeds
        static = {name: feeds[name] for name in self.recipe.static_inputs}
        computed = emulator.session(self.static.model).infer(static)
        return {name: x for name, x in feeds.items() if name not in static} | computed


class _Diverged(Exception):
    pass


def blame(captured: ir.Model, recipe: Recipe, case: Case, limit: float) -> str:
    """Export again, checking after each pass. Only a failed export pays for this."""

    def check(culprit: str) -> None:
        try:
            actual = emulator.session(again.model).infer(again.per_frame(case.feeds))
        except CompileError:
            return  # it holds an operator that only a later pass lowers
        if agreement.disagreement(actual, case.expected, max(limit, case.floor), case.rules):
            raise _Diverged(culprit)

    again = Rewriting(captured, recipe, check)
    # With a task, the graph takes the case's inputs only once it takes camera frames.
    first = camera_inputs(recipe.task).name if recipe.task else ""
    try:
        if not first:
            check(first)
        again.run()
    except _Diverged as diverged:
        if str(diverged) == first:
            return (
                "The graph differs from the model as captured, before any fold. If the model "
                "magnifies rounding, raise --tolerance; otherwise please report this."
            )
        return (
            f"It first diverged in the pass '{diverged}'. If the model subtracts nearly equal "
            "values, raise --tolerance; otherwise please report this."
        )
    return "The graph is right, so this runtime computes it differently. Try another --target."
