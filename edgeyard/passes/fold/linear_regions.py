"""Folding all the linear nodes between two tensors into a single convolution.

No block is recognised by name. From each node the pass walks back to the nearest tensor that all of
its inputs come from, composes the nodes in between, and keeps the result if it costs less.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import Refusal, node_pass
from edgeyard.passes.core.nodes import attribute, dims, op_type, operand, operands, private_producer
from edgeyard.passes.fold import affine_nodes
from edgeyard.passes.fold.affine import BORDER_SHIFT, Affine, stacked, summed
from edgeyard.passes.fold.affine_nodes import Layout, is_join, varying_inputs, write
from edgeyard.runtimes.operators import ACTIVATIONS, WEIGHTED

# These bounds keep the time linear in the graph's size. Regions grow step by step, as each
# rewrite leaves one node where there were several, so larger blocks still collapse.
MOST_NODES = 64
MOST_ROOTS = 5
MOST_ADDENDS = 12
LARGEST_MOVED_SHIFT = 1e3
COSTLIER = "one merged convolution would cost more than the separate nodes"
Addend = tuple[int, ir.Value]


@dataclass
class Walk:
    """A backward search for linear regions, in one layout.

    `obstacle` is the non-linear node that ended the last search, if it is worth reporting.
    """

    edit: Editor
    layout: Layout

    def __post_init__(self) -> None:
        self._maps: dict[ir.Node, Affine | None] = {}
        self.obstacle: ir.Node | None = None

    def read(self, node: ir.Node) -> Affine | None:
        """The node's affine map, cached."""
        if node not in self._maps:
            self._maps[node] = affine_nodes.read(node, self.layout)
        return self._maps[node]

    def is_linear(self, node: ir.Node) -> bool:
        """Whether the node can be part of a linear region."""
        return is_join(node, self.layout) or self.read(node) is not None

    def regions(self, *ends: ir.Value) -> Iterator[tuple[ir.Value, list[ir.Node]]]:
        """Yield each tensor that `ends` are affine in, nearest first, with the nodes between."""
        frontier, nodes = dict.fromkeys(ends), list[ir.Node]()
        while len(nodes) < MOST_NODES:
            latest = max(frontier, key=self.edit.position)
            node = latest.producer()
            if node is None or not self.is_linear(node):
                self.obstacle = node if len(frontier) > 1 or len(nodes) == 1 else None
                return
            del frontier[latest]
            frontier |= dict.fromkeys(varying_inputs(node))
            nodes.append(node)
            if len(frontier) == 1:
                yield next(iter(frontier)), nodes[::-1]

    def multiply_out(self, root: ir.Value, nodes: list[ir.Node]) -> dict[ir.Value, Affine]:
        """Express each node's output as an affine map of `root`."""
        identity = Affine.scaling(np.ones(self.layout.channels(root) or 0), self.layout.axes)
        maps = {root: identity}
        for node in nodes:
            x = varying_inputs(node)[0]
            if (step := self.read(node)) is not None:
                result = step if x is root else maps[x].then(step, self.size(x))
            else:
                terms = [maps[value] for value in operands(node)]
                if op_type(node) == "Sub":
                    terms[1] = terms[1].negated()
                self.require_one_size(node.outputs[0], terms)
                result = stacked(terms) if op_type(node) == "Concat" else summed(terms)
            maps[node.outputs[0]] = result
        return maps

    def size(self, value: ir.Value) -> tuple[int | None, ...]:
        """The value's spatial size."""
        return dims(value)[self.layout.channel_axis + 1 :]

    def require_one_size(self, value: ir.Value, terms: list[Affine]) -> None:
        """Refuse branches whose sizes agree only for some values of a dynamic dimension."""
        if None in self.size(value) and any((t.reach != terms[0].reach).any() for t in terms):
            raise Refusal("the branches' sizes depend on a dynamic dimension; give a static shape")


@node_pass("fold BatchNorm and branches", {*affine_nodes.READERS, "Sum", "Concat"})
def linear_regions(edit: Editor, node: ir.Node) -> None:
    """Replace sums and chains of affine maps with one Conv, Gemm or MatMul.

        W₂·(W₁·x + b₁) + b₂ = (W₂·W₁)·x + (W₂·b₁ + b₂)
        (W₁·x + b₁) + (W₂·x + b₂) = (W₁ + W₂)·x + (b₁ + b₂)

    A BatchNorm is the map with W = gamma / √(variance + ε) and b = beta - W·mean.
    """
    refusal = None
    for layout in affine_nodes.layouts(node.outputs[0]):
        walk = Walk(edit, layout)
        if not walk.is_linear(node):
            continue
        for attempt in (_collapse, _collapse_two_addends, _fold_into_every_reader):
            try:
                if attempt(walk, node):
                    return
            except Refusal as reason:
                edit.discard()
                refusal = refusal or reason
    if refusal:
        raise refusal


def _collapse(walk: Walk, node: ir.Node) -> bool:
    y, reason = node.outputs[0], None
    for root, nodes in itertools.islice(walk.regions(y), MOST_ROOTS):
        if len(nodes) == 1 and not _is_identity(walk.read(node)) and not is_join(node, walk.layout):
            continue
        if shared := _shared_layer(nodes):
            reason = reason or f"the {op_type(shared)}'s output is also used elsewhere"
        elif _has_kernel(nodes) or all(map(_is_elementwise, nodes)):
            try:
                if walk.edit.replace_if_cheaper({y: _draft(walk, root, nodes)}):
                    return True
                reason = reason or _why_costlier(walk, nodes)
            except Refusal as refusal:
                walk.edit.discard()
                reason = reason or str(refusal)
        if any(op_type(other) in WEIGHTED for other in nodes[:-1]):
            break  # larger regions were tried when the pass visited that layer
    else:
        reason = reason or _describe_obstacle(walk.obstacle, node)
    if reason:
        raise Refusal(reason)
    return False


def _draft(walk: Walk, root: ir.Value, nodes: list[ir.Node]) -> ir.Value:
    *earlier, last = nodes
    conv = walk.read(last)
    if conv and conv.padded_axes.any() and op_type(last) == "Conv" and earlier:
        before = walk.multiply_out(root, earlier)[operand(last, 0)]
        if before.bias.any():
            # The shift must stay a node, but what scales or reorders the channels need not.
            shifted = walk.edit("Add", root, _shift_in_front(before))
            merged = before.without_bias().then(conv, walk.size(operand(last, 0)))
            return write(walk.edit, shifted, merged)
    return write(walk.edit, root, walk.multiply_out(root, nodes)[last.outputs[0]])


def _shift_in_front(affine: Affine) -> np.ndarray:
    """The c for which M·(x + c) = M·x + bias, where M only scales and reorders channels."""
    if not affine.is_pointwise or affine.inputs != affine.outputs:
        raise Refusal(BORDER_SHIFT)
    matrix = affine.weights()[:, :, 0]
    rows, columns = np.nonzero(matrix)
    sources = rows // (affine.outputs // affine.groups) * matrix.shape[1] + columns
    every = np.arange(affine.inputs)
    if not (np.array_equal(rows, every) and np.array_equal(np.sort(sources), every)):
        raise Refusal(BORDER_SHIFT)
    shift = np.empty_like(affine.bias)
    shift[sources] = affine.bias / matrix[rows, columns].reshape(-1, *[1] * affine.axes)
    if np.abs(shift).max() > LARGEST_MOVED_SHIFT:
        raise Refusal(BORDER_SHIFT)
    return shift


def _collapse_two_addends(walk: Walk, node: ir.Node) -> bool:
    """Merge two branches of a longer sum, whatever else is added between them."""
    if op_type(node) == "Concat" or not is_join(node, walk.layout):
        return False
    sides = [_addends(walk.layout, *signed) for signed in _signed_inputs(node, 1)]
    addends = [addend for side in sides for addend in side]
    if not 2 < len(addends) <= MOST_ADDENDS:
        return False
    side_of = [index for index, side in enumerate(sides) for _ in side]
    for first, second in itertools.combinations(range(len(addends)), 2):
        pair = (addends[first], addends[second])
        apart = side_of[first] != side_of[second]
        region = apart and next(walk.regions(*(x for _, x in pair)), None)
        if not region or not _has_kernel(region[1]):
            continue
        try:
            maps = walk.multiply_out(*region)
            terms = [maps[x] if sign > 0 else maps[x].negated() for sign, x in pair]
            walk.require_one_size(node.outputs[0], terms)
            total = write(walk.edit, region[0], summed(terms))
        except Refusal:
            continue
        for index, (sign, x) in enumerate(addends):
            if index not in (first, second):
                total = walk.edit("Add" if sign > 0 else "Sub", total, x)
        if walk.edit.replace_if_cheaper({node.outputs[0]: total}):
            return True
    return False


def _signed_inputs(node: ir.Node, sign: int) -> list[Addend]:
    later = -sign if op_type(node) == "Sub" else sign
    return [(later if index else sign, value) for index, value in enumerate(operands(node))]


def _addends(layout: Layout, sign: int, value: ir.Value) -> list[Addend]:
    found, open_sums = list[Addend](), [(sign, value)]
    while open_sums and len(found) + len(open_sums) <= MOST_ADDENDS:
        sign, value = open_sums.pop()
        inner = private_producer(value, "Add", "Sub", "Sum")
        if inner is not None and is_join(inner, layout):
            open_sums += _signed_inputs(inner, sign)
        else:
            found.append((sign, value))
    return found + open_sums


def _fold_into_every_reader(walk: Walk, node: ir.Node) -> bool:
    """Fold a BatchNorm that feeds several layers into all of them, or into none."""
    y, scaling = node.outputs[0], walk.read(node)
    readers = y.consumers()
    if scaling is None or not _is_elementwise(node) or len(readers) < 2:
        return False
    if not all(r.graph is node.graph and op_type(r) in WEIGHTED and walk.read(r) for r in readers):
        return False
    root = varying_inputs(node)[0]
    drafts = {reader.outputs[0]: _draft(walk, root, [node, reader]) for reader in readers}
    return walk.edit.replace_if_cheaper(drafts)


def _is_identity(step: Affine | None) -> bool:
    if step is None or not (step.is_pointwise and step.is_channelwise) or step.bias.any():
        return False
    return bool((step.weights() == 1).all())


def _is_elementwise(node: ir.Node) -> bool:
    return op_type(node) in ("Add", "BatchNormalization", "Div", "Mul", "Neg", "Sub", "Sum")


def _has_kernel(nodes: list[ir.Node]) -> bool:
    """Whether the region has a layer or a pool. Slices and pads alone never become a Conv."""
    return any(op_type(node) in WEIGHTED or op_type(node) == "AveragePool" for node in nodes)


def _used_outside(nodes: list[ir.Node]) -> list[ir.Node]:
    inside = set(nodes)
    return [
        node
        for node in nodes[:-1]
        if node.outputs[0].is_graph_output() or not inside.issuperset(node.outputs[0].consumers())
    ]


def _shared_layer(nodes: list[ir.Node]) -> ir.Node | None:
    """A node, from the first layer on, that folding would duplicate because others read it."""
    onwards = itertools.dropwhile(lambda node: op_type(node) not in WEIGHTED, nodes)
    return next(iter(_used_outside(list(onwards))), None)


def _why_costlier(walk: Walk, nodes: list[ir.Node]) -> str | None:
    *earlier, last = nodes
    if not any(op_type(node) in WEIGHTED for node in nodes):
        return None
    if shared := _used_outside(nodes):
        return f"the {op_type(shared[0])}'s output is also used elsewhere"
    step, first = walk.read(last), op_type(nodes[0])
    if len(nodes) == 2 and op_type(last) == "Add" and first in WEIGHTED and step is not None:
        varies = "the added constant varies over the feature map, so it cannot be a bias"
        return None if first == "MatMul" else varies
    if step and step.padded_axes.any() and all(map(_is_elementwise, earlier)):
        return BORDER_SHIFT
    return COSTLIER


def _describe_obstacle(obstacle: ir.Node | None, node: ir.Node) -> str | None:
    if obstacle is None or not (op_type(node) in WEIGHTED or len(varying_inputs(node)) > 1):
        return None
    if op_type(obstacle) in ACTIVATIONS and op_type(operand(obstacle, 0).producer()) in WEIGHTED:
        name = op_type(obstacle).replace("Relu", "ReLU")
        place = "between the convolutions" if op_type(node) in WEIGHTED else "in a branch"
        return f"{name} {place}"
    if op_type(obstacle) == "Pad":
        return f"padding that is not zeros ({attribute(obstacle, 'mode', 'constant')} mode)"
    if op_type(obstacle) == "AveragePool" and not attribute(obstacle, "ceil_mode"):
        return "AveragePool has count_include_pad=0, so no convolution equals it on the border"
    return None
