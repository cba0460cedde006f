"""How often `edgeyard check` is right, beside a plain threshold on mean latency.

Usage: python -m comparisons.gate [--count N]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import edgeyard
from comparisons import common

MARGIN, PLAIN_FRAMES = 0.05, 100
BLOCKS, SLOWER_BLOCKS, WIDTH, SIDE = 20, 22, 32, 56
# hashlib lets go of the interpreter's lock, so each thread fills a core.
BURSTS = """
import hashlib, os, random, threading, time
def burn(until):
    while time.monotonic() < until:
        hashlib.sha256(bytes(1 << 16))
while True:
    time.sleep(random.uniform(0.05, 0.5))
    until = time.monotonic() + random.uniform(0.05, 0.5)
    threads = [threading.Thread(target=burn, args=[until]) for _ in os.sched_getaffinity(0)]
    for thread in threads: thread.start()
    for thread in threads: thread.join()
"""


def convolutions(blocks, out):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.ReLU()) for _ in range(blocks))
    )
    return edgeyard.export(model, torch.randn(1, WIDTH, SIDE, SIDE), out=out)


@contextmanager
def bursts():
    with subprocess.Popen([sys.executable, "-c", BURSTS]) as load:
        try:
            yield
        finally:
            load.kill()


def true_times(*bundles):
    """Milliseconds for each, frame by frame in turns, apart from the gate's own code."""
    with ExitStack() as stack:
        runners = [stack.enter_context(edgeyard.load(bundle)) for bundle in bundles]
        routes = {index: partial(run, **run.bundle.probe()[0]) for index, run in enumerate(runners)}
        return common.interleaved(routes, seconds=5)


def mean_seconds(bundle):
    feeds, _ = bundle.probe()
    with edgeyard.load(bundle) as runner:
        for _ in range(10):
            runner(**feeds)
        start = time.perf_counter()
        for _ in range(PLAIN_FRAMES):
            runner(**feeds)
        return (time.perf_counter() - start) / PLAIN_FRAMES


def trials(baseline, candidate, count):
    ours, plain, seconds = Counter(), Counter(), []
    for _ in range(count):
        start = time.perf_counter()
        ours[edgeyard.check(baseline, candidate, MARGIN).verdict] += 1
        seconds.append(time.perf_counter() - start)
        before, after = mean_seconds(baseline), mean_seconds(candidate)
        plain["regression" if after > (1 + MARGIN) * before else "pass"] += 1
    verdicts = ours["pass"], ours["inconclusive"], ours["regression"]
    return count, *verdicts, f"{np.median(seconds):.1f} s", plain["pass"], plain["regression"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, help="runs for each row, in place of 50 and 20")
    count = parser.parse_args().count
    with tempfile.TemporaryDirectory() as folder:
        baseline = convolutions(BLOCKS, Path(folder, "baseline"))
        slower = convolutions(SLOWER_BLOCKS, Path(folder, "slower"))
        ms = true_times(baseline, slower)
        slowdown = f"{common.ratio(ms, 1, 0) - 1:.1%} slower"
        print(f"The baseline takes {np.median(ms[0]):.2f} ms, and the other bundle is {slowdown}.")
        verdicts = "Pass", "Inconclusive", "Regression", "Median time"
        common.header("Machine", "Candidate", "Runs", *verdicts, "Plain: pass", "Plain: regression")
        for setting, load in (("Quiet", nullcontext), ("Bursts", bursts)):
            for name, candidate, runs in (("The same", baseline, 50), (slowdown, slower, 20)):
                with load():
                    common.row(setting, name, *trials(baseline, candidate, count or runs))


if __name__ == "__main__":
    main()
