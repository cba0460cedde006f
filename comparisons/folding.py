"""Folding from the graph alone, beside onnxsim, onnxslim and each author's own method."""

import functools
import time

import numpy as np
import onnxsim
import onnxslim
import timm
import torch

import edgeyard
from comparisons.common import RUNTIMES, header, interleaved, plain_export, ratio, row
from edgeyard.runtimes.agreement import error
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
        model, example = with_recipe_weights(timm.create_model(name)), torch.from_numpy(x)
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


if __name__ == "__main__":
    growth()
    models()
