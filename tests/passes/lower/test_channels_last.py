"""The rewrites for INT8 kernels that use NHWC."""

import pytest

from edgeyard.passes.core.manager import PassManager
from edgeyard.passes.lower.channels_last import matmul_to_conv, shift_before_transpose
from tests.graphs import Graph, output, prepared
from tests.support import relative_error


@pytest.mark.parametrize("matrices", [[(5, 3)], [(1, 2, 3), (1, 5, 2)]])
def test_the_rewrites_for_nhwc_are_exact(matrices):
    g = Graph()
    frame = g.Add(g.Transpose(g.input(1, 4, 6, 3), perm=[0, 3, 1, 2]), g.normal(3, 1, 1))
    y = g.Reshape(g.Relu(frame), [1, 3, 24])
    for shape in matrices:
        y = g.MatMul(g.input(*shape), y)
    model = prepared(g, g.Reshape(y, [1, 5, 4, 6]))
    expected, manager = output(model, g.feeds), PassManager(model)
    assert (manager.apply(shift_before_transpose), manager.apply(matmul_to_conv)) == (1, 1)
    assert relative_error(output(model, g.feeds), expected) < 1e-6
