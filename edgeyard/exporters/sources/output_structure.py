"""What the last nodes of a graph say about the meaning of its output."""

from collections.abc import Collection

import onnx_ir as ir

from edgeyard.passes.core.nodes import (
    attribute,
    constant,
    dims,
    op_type,
    operand,
    operands,
    optional,
)
from edgeyard.runtimes.operators import DQ, POOLS, QDQ, SELECTIONS, VIEWS, Q

_VIEWS = VIEWS | QDQ | {"Cast"}
_AVERAGES = POOLS | {"ReduceMax", "ReduceMean", "Resize"}


def is_probability(value: ir.Value) -> bool:
    """Whether a sigmoid or a similar operator has already brought it between 0 and 1."""
    node = _producer(value, _VIEWS | SELECTIONS | _AVERAGES)
    if node is not None and op_type(node) == "Clip":
        low, high = (constant(optional(node, index)) for index in (1, 2))
        return bool(low is not None and high is not None and low >= 0 and high <= 1)
    if node is not None and op_type(node) in ("Div", "Reciprocal"):  # 1 / (1 + exp(-x))
        total = _producer(operands(node)[-1], _VIEWS)
        terms = operands(total) if total and op_type(total) == "Add" else ()
        return any(op_type(term.producer()) == "Exp" for term in terms)
    return op_type(node) in ("HardSigmoid", "Sigmoid", "Softmax")


def selects_rows(value: ir.Value) -> bool:
    """Whether a TopK or an NMS lies anywhere before it."""
    nodes = [value.producer()]
    seen = set(nodes)
    for node in nodes:
        earlier = set(node.predecessors() if node else ()) - seen
        seen |= earlier
        nodes += earlier
    return any(op_type(node) in ("NonMaxSuppression", "TopK") for node in nodes)


def joined_widths(value: ir.Value) -> tuple[list[int | None], bool]:
    """The sizes of the parts that a last Concat joins, and whether a Transpose follows it."""
    node = _producer(value, _VIEWS)
    transposed = node is not None and op_type(node) == "Transpose"
    if node is not None and transposed:
        node = _producer(operand(node, 0), _VIEWS)
    if node is None or op_type(node) != "Concat":
        return [], False
    axis = attribute(node, "axis")
    return [dims(part)[axis] if dims(part) else None for part in operands(node)], transposed


def class_count(rows: ir.Value) -> int | None:
    """How many classes the ids in the last column were chosen from, if the graph shows it."""
    join = _producer(rows, _VIEWS | SELECTIONS)
    if join is None or op_type(join) != "Concat":
        return None
    node = _producer(operands(join)[-1], _VIEWS | SELECTIONS)
    if node is not None and op_type(node) == "ArgMax" and (shape := dims(operand(node, 0))):
        return shape[attribute(node, "axis", 0)]
    divisor = constant(operand(node, 1)) if node is not None and op_type(node) == "Mod" else None
    return int(divisor.item()) if divisor is not None and divisor.size == 1 else None


def _producer(value: ir.Value, through: Collection[str]) -> ir.Node | None:
    """The nearest node before `value` that changes its numbers, past any `through` operators."""
    node = value.producer()
    while node is not None and (op_type(node) in through or _changes_nothing(node)):
        node = operand(node, 0).producer()
    return node


def _changes_nothing(node: ir.Node) -> bool:
    """Whether it multiplies by 1, or adds or removes the zero point around a Q/DQ pair."""
    other = constant(optional(node, 1))
    if other is None or other.size != 1:
        return False
    if op_type(node) == "Add":
        return [op_type(reader) for reader in node.successors()] == [Q]
    if op_type(node) == "Sub":
        return op_type(operand(node, 0).producer()) == DQ
    return op_type(node) == "Mul" and other.item() == 1
