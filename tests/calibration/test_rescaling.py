"""Rescaling for FP16's range, on seeded random graphs."""

import pytest

from edgeyard.calibration.overflow import SAFE, measure_peaks
from edgeyard.calibration.rescaling import rescale
from tests.graphs import Graph, output, prepared
from tests.support import relative_error


@pytest.mark.parametrize("seed", range(20))
def test_rescaling_is_exact_and_leaves_nothing_out_of_range(seed):
    g = Graph(seed)
    x = g.input(1, 4, 6, 6)
    big = g.Mul(g.Relu(g.conv(x, 4, 4)), 10 ** g.random.uniform(2, 6))
    steps = [
        lambda a: g.Add(a, big),
        lambda a: g.conv(a, 4, 4),
        lambda a: g.Sqrt(g.Add(g.Mul(a, a), 1.0)),
        lambda a: g.Sqrt(g.Pow(a, 2.0)),
        lambda a: g.Sub(a, g.ReduceMean(a, [2, 3])),
        lambda a: g.Div(g.MatMul(a, a), 1e5),
    ]
    y = big
    for _ in range(3):
        y = steps[g.random.randint(len(steps))](y)
    model = prepared(g, g.Div(y, g.ReduceMax(y, keepdims=1)))
    expected = output(model, g.feeds)
    rescale(model.graph, measure_peaks(model, lambda: [g.feeds]))
    peaks = measure_peaks(model, lambda: [g.feeds])
    assert max(map(peaks.within, model.graph)) <= SAFE
    assert max(peaks.of(x) for x in model.graph.initializers.values() if x.uses()) <= SAFE
    assert relative_error(output(model, g.feeds), expected) < 1e-5
