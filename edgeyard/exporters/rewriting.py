"""The passes that an export applies, and finding the one at fault when verification fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from edgeyard.errors import CompileError
from edgeyard.manifest import NearMiss, PassRecord, TaskSpec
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


@dataclass(frozen=True)
class Rewritten:
    """A graph, and the record of the passes that made it."""

    model: ir.Model
    # The part that depends only on static inputs, once it has been split off.
    static: ir.Model | None = None
    passes: tuple[PassRecord, ...] = ()
    near_misses: tuple[NearMiss, ...] = ()

    def after(self, manager: PassManager) -> "Rewritten":
        """The manager's graph, with its passes added to the record."""
        misses = dict.fromkeys([*self.near_misses, *manager.near_misses()])
        return Rewritten(manager.model, self.static, (*self.passes, *manager.records), (*misses,))


# Called with the graph as it stands, and the name of a pass that has just changed it.
Watcher = Callable[[Rewritten, str], None]


def with_shapes(captured: ir.Model) -> ir.Model:
    """A copy of the captured graph with its constants folded, so that its MACs can be counted."""
    if (parameters := cost.measure(captured.graph).parameters) > MOST_PARAMETERS:
        raise CompileError(
            f"The model has {parameters:,} parameters. The limit is {MOST_PARAMETERS:,}."
        )
    PassManager(model := captured.clone()).apply(fold_constants)
    return model


def fold(
    captured: ir.Model,
    task: TaskSpec | None,
    static_inputs: Sequence[str],
    watch: Watcher | None = None,
) -> Rewritten:
    """Apply to a copy the passes that are the same for every target."""
    model, static = captured.clone(), StaticSplit(static_inputs)
    manager = PassManager(
        model, watch and (lambda name: watch(Rewritten(model, static.model), name))
    )
    if task:
        manager.apply(camera_inputs(task))
    manager.apply(static.mark)
    apply_folds(manager)
    if static_inputs:
        manager.apply(static.split)
    if static.model:
        apply_lowerings(PassManager(static.model), SESSION)
    return Rewritten(model, static.model).after(manager)


def lower(folded: Rewritten, target: Target, watch: Watcher | None = None) -> Rewritten:
    """Rewrite a copy with the operators that the target has."""
    copy = replace(folded, model=folded.model.clone())
    manager = PassManager(copy.model, watch and partial(watch, copy))
    apply_lowerings(manager, target)
    manager.apply(clean_up(target))
    return copy.after(manager)


class _Diverged(Exception):
    """Holds the name of the first pass after which the outputs were wrong."""


def blame(
    captured: ir.Model,
    task: TaskSpec | None,
    static_inputs: Sequence[str],
    target: Target,
    case: Case,
    limit: float,
) -> str:
    """Say why `case` fails, by applying the passes again and checking the outputs after each."""

    def check(graph: Rewritten, name: str) -> None:
        feeds = dict(case.feeds)
        try:
            if graph.static:
                static = {each: feeds.pop(each) for each in static_inputs}
                feeds |= emulator.session(graph.static).infer(static)
            actual = emulator.session(graph.model).infer(feeds)
        except CompileError:
            return  # it holds an operator that only a later pass lowers
        if agreement.disagreement(actual, case.expected, max(limit, case.floor), case.rules):
            raise _Diverged(name)

    # With a task, the graph accepts the case's inputs only once it takes camera frames.
    first = camera_inputs(task).name if task else ""
    try:
        if not first:
            check(Rewritten(captured), first)
        lower(fold(captured, task, static_inputs, check), target, check)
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
