"""What a pass is, and running a row of them."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from edgeyard.errors import CompileError, EdgeyardError, first_line, format_list
from edgeyard.manifest import NearMiss, PassRecord
from edgeyard.passes.core import cost
from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.nodes import module_of, op_type


class Refusal(Exception):
    """Raised by a rule that nearly applied. Its text is the reason that `--explain` shows."""


@dataclass(frozen=True)
class Outcome:
    rewrites: int
    refusals: dict[ir.Node, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Pass:
    """Rewrites a model in place, and leaves the numbers that it computes unchanged."""

    name: str
    run: Callable[[ir.Model], Outcome]


Rule = Callable[[Editor, ir.Node], object]


def node_pass(name: str, kinds: Collection[str]) -> Callable[[Rule], Pass]:
    """Make a pass of a rule that is offered each node of these kinds, its own new ones too."""

    def decorate(rule: Rule) -> Pass:
        def run(model: ir.Model) -> Outcome:
            edit, refusals = Editor(model), {}
            queue = deque(model.graph)
            while queue:
                node = queue.popleft()
                if node.graph is None or op_type(node) not in kinds:
                    continue
                edit.anchor, edit.inserted = node, []
                try:
                    rule(edit, node)
                except Refusal as refusal:
                    refusals[node] = str(refusal)
                edit.discard()
                queue.extendleft(reversed(edit.inserted))
            edit.finish()
            return Outcome(edit.rewrites, refusals)

        return Pass(name, run)

    return decorate


class PassManager:
    """Applies passes to one model, and keeps what each did."""

    def __init__(self, model: ir.Model, after_change: Callable[[str], None] | None = None) -> None:
        self.model = model
        self.records: list[PassRecord] = []
        self._after_change = after_change
        self._refusals: dict[str, dict[ir.Node, str]] = {}
        self._size = cost.measure(model.graph)

    def apply(self, step: Pass) -> int:
        try:
            outcome = step.run(self.model)
        except EdgeyardError:
            raise
        except Exception as error:
            earlier = format_list(dict.fromkeys(record.name for record in self.records), 20)
            raise CompileError(
                f"The pass '{step.name}' failed: {first_line(error)} (passes before it: "
                f"{earlier}). "
                "Please report this, with the model if you can."
            ) from error
        self._refusals[step.name] = outcome.refusals
        if outcome.rewrites:
            before, self._size = self._size, cost.measure(self.model.graph)
            self.records.append(
                PassRecord(
                    name=step.name, rewrites=outcome.rewrites, before=before, after=self._size
                )
            )
            if self._after_change:
                self._after_change(step.name)
        return outcome.rewrites

    def near_misses(self) -> list[NearMiss]:
        return [
            NearMiss(pass_name=name, module=module_of(node) or node.name or "", reason=reason)
            for name, refusals in self._refusals.items()
            for node, reason in refusals.items()
            if node.graph is not None
        ]
