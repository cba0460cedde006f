"""Seeded random graphs: some that must fold to one node, some that must not, and any at all."""

import onnx_ir as ir
import pytest

from edgeyard.passes.core import cost
from edgeyard.passes.fold.constants import fold_constants
from edgeyard.passes.fold.folding import editable
from tests.graphs import Graph
from tests.support import operators


class Branches:
    """Linear branches on one input that all fit inside one kernel."""

    def __init__(self, seed):
        self.g = g = Graph(seed, opset=[13, 17, 18, 21][seed % 4])
        self.pick = lambda *choices: choices[g.random.randint(len(choices))]
        self.axes, self.kernel = self.pick(1, 2, 2), self.pick(3, 5, 7)
        self.channels, self.group = 8, self.pick(1, 2, 8)
        self.strides = [self.pick(1, 1, 2)] * self.axes
        self.x = g.input(self.pick(1, 2), 8, *g.random.randint(7, 12, self.axes).tolist())

    def conv(self, x, kernel, **options):
        kernel = [kernel] * self.axes if isinstance(kernel, int) else kernel
        options = {
            "group": self.pick(self.group, 8),
            "strides": self.strides,
            "bias": self.pick(0, 1),
        } | options
        return self.g.conv(x, 8, 8, kernel, **options)

    def dress(self, y):
        g, per_channel = self.g, (8, *[1] * self.axes)
        return self.pick(
            lambda: y,
            lambda: g.norm(y, 8),
            lambda: g.Mul(g.normal(*per_channel), y),
            lambda: g.Div(y, g.positive()),
            lambda: g.Sub(g.normal(1, *per_channel), y),
            lambda: g.Add(g.Neg(y), g.normal()),
        )()

    def branch(self, depth=0):
        g, x, ones = self.g, self.x, [1] * self.axes
        sizes = range(1, self.kernel + 1, 2)
        window = {"kernel_shape": [3] * self.axes, "pads": ones * 2, "strides": self.strides}
        choices = [
            lambda: self.conv(x, [self.pick(*sizes) for _ in ones]),
            lambda: self.conv(x, 3, dilations=[self.kernel // 2] * self.axes),
            lambda: self.conv(g.norm(x, 8), 1),
            lambda: self.conv(g.Mul(x, g.normal(8, *ones)), 3),
            lambda: self.conv(self.conv(x, 1, strides=ones, bias=False), 3),
            lambda: self.conv(g.norm(self.conv(x, 3), 8), 1, strides=ones),
            lambda: self.conv(
                g.norm(self.conv(x, 1, strides=ones, pads=ones * 2), 8), 3, pads=None
            ),
            lambda: g.AveragePool(x, count_include_pad=1, **window),
        ]
        if self.strides == ones:
            choices.append(lambda: x)
        if depth < 2:
            choices.append(lambda: self.combine([self.branch(depth + 1) for _ in range(2)]))
        return self.dress(self.pick(*choices)())

    def combine(self, branches):
        total, *others = self.g.random.permutation(branches).tolist()
        for other in others:
            total = self.pick(self.g.Add, self.g.Sub)(total, other)
        return total

    def full(self):
        return self.conv(self.x, self.kernel, group=self.group)


@pytest.mark.parametrize("seed", range(150))
def test_random_branches_fold_to_one_convolution(seed):
    b = Branches(seed)
    y = b.dress(b.combine([b.full(), *(b.branch() for _ in range(b.pick(1, 2, 3, 4)))]))
    assert operators(b.g.folded(y)) == {"Conv": 1}


@pytest.mark.parametrize("seed", range(40))
def test_branches_that_must_not_fold_keep_their_nodes(seed):
    b = Branches(seed)
    g, x, ones = b.g, b.x, [1] * b.axes
    spoiled = b.pick(
        lambda: g.Relu(b.conv(x, 1)),
        lambda: b.conv(g.Sigmoid(x), 3),
        lambda: b.conv(g.Pad(x, [0, 0, *ones] * 2, mode="edge"), 3, pads=None),
        lambda: b.conv(g.input(*g.feeds[x].shape), 1),
        lambda: b.conv(b.conv(x, 3, strides=ones), 3),
        lambda: b.conv(g.Mul(x, g.normal(g.feeds[x].shape[-1])), 3),
        lambda: g.MaxPool(x, kernel_shape=[3] * b.axes, pads=ones * 2, strides=b.strides),
    )()
    y = g.Add(b.full(), spoiled)
    assert operators(g.folded(y)) == operators(g.model(y))


def total_cost(proto):
    model = editable(proto)
    fold_constants.run(model)
    return sum(map(cost.cost, model.graph))


def grow(g, shapes):
    """Add one node of any kind to any earlier tensor."""
    pick = lambda *choices: choices[g.random.randint(len(choices))]  # noqa: E731
    x = pick(*list(shapes)[-4:])
    _, channels, height, width = shape = shapes[x]
    alike = pick(*[y for y in shapes if shapes[y] == shape])
    same_size = pick(*[y for y in shapes if shapes[y][2:] == shape[2:]])

    def any_conv():
        group = pick(*[n for n in (1, 1, 2, channels) if channels % n == 0])
        kernel = [g.random.randint(1, min(3, side) + 1) for side in (height, width)]
        pads = g.random.randint(0, 3, 4).tolist()
        dilations = [pick(1, 2) if side >= 5 else 1 for side in (height, width)]
        strides = [pick(1, 1, 2), pick(1, 1, 3)]
        return g.conv(
            x,
            channels,
            group * pick(1, 2, 4),
            kernel,
            pick(0, 1),
            group,
            pads=pads,
            strides=strides,
            dilations=dilations,
        )

    small = height * width < 150
    origin = {"coordinate_transformation_mode": pick("asymmetric", "half_pixel", "align_corners")}
    return pick(
        any_conv,
        any_conv,
        lambda: g.conv(x, channels, channels, pick((1, 1), (3, 3), (1, 3)), pick(0, 1)),
        lambda: g.conv(x, channels, pick(2, 32), pick((1, 1), (3, 3))),
        lambda: g.norm(x, channels),
        lambda: g.Add(x, alike),
        lambda: g.Sub(g.Add(x, alike), g.Mul(alike, 0.3)),
        lambda: g.Mul(x, g.Sigmoid(pick(alike, g.GlobalAveragePool(alike)))),
        lambda: g.Concat(x, same_size, axis=1),
        lambda: pick(g.Add, g.Mul, g.Div)(
            x, g.positive(*pick((), (width,), (channels, 1, 1), (height, 1), shape))
        ),
        lambda: g.Pad(
            x,
            [0, 0, *g.random.randint(0, 2, 2), 0, 0, *g.random.randint(0, 3, 2)],
            pick(0.0, 0.0, 1.0),
        ),
        lambda: g.Gather(x, g.random.permutation(channels)[: pick(1, channels)], axis=1),
        lambda: g.Tanh(x),
        lambda: g.enlarge(
            x, pick(2, 3, 1.5) if small else 1, pick("nearest", "linear"), **pick({}, origin)
        ),
    )()


@pytest.mark.parametrize("seed", range(200))
def test_any_graph_keeps_its_numbers_and_costs_no_more(seed):
    g = Graph(seed, opset=[13, 18][seed % 2])
    shape = (1 + seed % 3 // 2, *g.random.randint(2, 9, 3).tolist())
    shapes = {g.input(*shape): shape}
    for _ in range(12):
        y = grow(g, shapes)
        shapes[y] = tuple(ir.from_proto(g.model(y)).graph.outputs[0].shape)
    outputs = dict.fromkeys([y, list(shapes)[g.random.randint(1, 13)]])
    folded = g.folded(*outputs)
    assert total_cost(folded) <= total_cost(g.model(*outputs))
