"""Folding from the graph alone, beside onnxsim, onnxslim and each author's own method."""

import functools
import time

import numpy as np
import onnxsim
import onnxslim
import timm
import torch

import edgeyard
from comparisons.common import (
    RUNTIMES,
    header,
    interleaved,
    plain_export,
    ratio,
    row,
    with_bounded_norms,
)
from edgeyard.tasks.metrics.agreement import error
from tests.graphs import Graph
from tests.support import normal, operators, with_recipe_weights

MODELS = ("repvgg_a0", "mobileone_s0", "fastvit_t8", "repvit_m0_9", "repghostnet_100")
PEERS = ("onnxsim", "onnxslim", "author")


def models():
    header(
        "Model",
        "Runtime",
        "Convs, norms: onnxsim",
        "author",
        "edgeyard",
        "Error",
        "edgeyard ms",
        *(f"{peer} ÷ edgeyard" for peer in PEERS),
    )
    x = normal(1, 3, 224, 224)
    for name in MODELS:
        model = with_bounded_norms(with_recipe_weights(timm.create_model(name)), x)
        example = torch.from_numpy(x)
        expected, exported = model(example).detach().numpy(), plain_export(model, example)
        untouched = torch.onnx.export(model, (example,), optimize=False, verbose=False).model_proto
        graphs = {
            "edgeyard": edgeyard.fold(untouched),
            "onnxsim": onnxsim.simplify(exported)[0],
            "onnxslim": onnxslim.slim(exported),
            "author": onnxsim.simplify(
                plain_export(timm.utils.reparameterize_model(model), example)
            )[0],
        }
        counts = [
            f"{found['Conv']}, {found.get('BatchNormalization', 0)}"
            for found in (operators(graphs[route]) for route in ("onnxsim", "author", "edgeyard"))
        ]
        for runtime, load in RUNTIMES.items():
            routes = {
                route: functools.partial(load(graph, 1), x) for route, graph in graphs.items()
            }
            samples = interleaved(routes, seconds=5)
            figures = [
                f"{error(routes['edgeyard'](), expected):.0e}",
                f"{np.median(samples['edgeyard']):.2f}",
            ]
            row(
                f"`{name}`",
                runtime,
                *counts,
                *figures,
                *(f"{ratio(samples, peer):.2f}" for peer in PEERS),
            )


def blocks(g, x):
    dense, point = g.norm(g.conv(x, 32, 32), 32), g.norm(g.conv(x, 32, 32, (1, 1)), 32)
    return g.Relu(g.Add(g.Add(dense, point), g.norm(x, 32)))


def chain(g, x):
    return g.Add(x, g.Mul(g.norm(g.conv(x, 32, 32, (1, 1)), 32), 0.01))


def growth():
    sizes = (500, 2000, 8000)
    header("Graph", *(f"{size} nodes" for size in sizes))
    for label, step in (("Three-branch blocks", blocks), ("One linear region", chain)):
        seconds = []
        for size in sizes:
            g = Graph()
            y = g.input(1, 32, 16, 16)
            while len(g.nodes) < size:
                y = step(g, y)
            model, start = g.model(y), time.perf_counter()
            edgeyard.fold(model)
            seconds.append(f"{time.perf_counter() - start:.2f} s")
        row(label, *seconds)


def concat(g, *parts):
    return g.Concat(*parts, axis=1)


REWRITES = {
    "1×1 and sigmoid before a nearest enlargement": lambda g: [
        g.Sigmoid(g.conv(g.enlarge(g.input(1, 64, 6, 8), 16), 64, 256, (1, 1)))
    ],
    "1×1 before a bilinear enlargement": lambda g: [
        g.conv(g.enlarge(g.input(1, 128, 40, 40), 2, "linear"), 128, 128, (1, 1))
    ],
    "3×3 over repeated pixels, 32 channels": lambda g: [
        g.conv(g.enlarge(g.input(1, 32, 40, 40), 2), 32, 32)
    ],
    "3×3 over repeated pixels, 256 channels": lambda g: [
        g.conv(g.enlarge(g.input(1, 256, 20, 20), 2), 256, 256)
    ],
    "3×3 over a concatenation with repeated pixels": lambda g: [
        g.conv(
            concat(
                g,
                g.input(1, 64, 48, 64),
                g.input(1, 1, 48, 64),
                g.enlarge(g.input(1, 256, 24, 32), 2),
            ),
            321,
            256,
        )
    ],
    "1×1 over 256 + 1 channels, to 8": lambda g: [
        g.conv(concat(g, g.input(1, 256, 96, 128), g.input(1, 1, 96, 128)), 257, 8, (1, 1))
    ],
    "Three sibling 1×1, 256 channels to 8 each": lambda g: [
        g.conv(x, 256, 8, (1, 1)) for x in [g.input(1, 256, 80, 80)] * 3
    ],
    "Three sibling 1×1, 256 channels to 64 each": lambda g: [
        g.conv(x, 256, 64, (1, 1)) for x in [g.input(1, 256, 80, 80)] * 3
    ],
    "(Q·K)·V with 32 channels": lambda g: [
        g.MatMul(g.Div(g.MatMul(g.input(25600, 32), g.input(32, 25)), 5.7), g.input(25, 32))
    ],
    "x + x·gate": lambda g: [
        g.Add(x := g.input(1, 256, 96, 128), g.Mul(x, g.Sigmoid(g.GlobalAveragePool(x))))
    ],
}


def rewrites():
    header("Rewrite", *(f"Before ÷ after, {runtime}" for runtime in RUNTIMES))
    for label, build in REWRITES.items():
        g = Graph()
        before = g.model(*map(g.Relu, build(g)))
        graphs = {"before": before, "edgeyard": edgeyard.fold(before)}
        if [node.name for node in before.graph.node] == [
            node.name for node in graphs["edgeyard"].graph.node
        ]:
            row(label, *["left alone"] * len(RUNTIMES))
            continue
        gains = []
        for load in RUNTIMES.values():
            routes = {
                name: functools.partial(load(graph, 1), *g.feeds.values())
                for name, graph in graphs.items()
            }
            gains.append(f"{ratio(interleaved(routes, seconds=1.5), 'before'):.2f}")
        row(label, *gains)


if __name__ == "__main__":
    growth()
    rewrites()
    models()
