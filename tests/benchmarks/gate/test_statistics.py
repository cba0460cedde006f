"""The gate's rounds and its interval, on a simulated machine."""

import math
import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from edgeyard.benchmarks.gate.interval import FEWEST_ROUNDS, interval, outcome
from edgeyard.benchmarks.gate.rounds import frame_ms, play_round
from edgeyard.benchmarks.gate.timing_process import TURN_MS
from edgeyard.benchmarks.timing.loop import Duration, repeat


@dataclass
class Machine:
    """A clock that each frame moves on, by its cost and the machine's noise."""

    seed: int
    # Slowing by this share each second, as when it heats up.
    drift: float = 0
    # The share of frames that are held up for a long while.
    outliers: float = 0
    # The spread of a noise that lasts for some hundred frames.
    correlated: float = 0
    # The spread of each process's own speed.
    processes: float = 0.005
    # What the second of two open processes pays.
    unfair: float = 0

    def __post_init__(self):
        self.random, self.ms, self.level = random.Random(self.seed), 0.0, 0.0
        self.open = self.most_open = self.started = 0

    def frame(self, cost):
        gauss = self.random.gauss
        self.level = 0.99 * self.level + gauss(0, self.correlated * math.sqrt(1 - 0.99**2))
        ms = cost * (1 + self.drift * self.ms / 1000) * math.exp(self.level + gauss(0, 0.005))
        ms += self.random.uniform(2, 20) * cost * (self.random.random() < self.outliers)
        self.ms += ms
        return ms

    @contextmanager
    def start(self, cost):
        speed = math.exp(self.random.gauss(0, self.processes)) * (1 + self.unfair * self.open)
        self.open, self.started, self.ms = self.open + 1, self.started + 1, self.ms + 200
        self.most_open = max(self.most_open, self.open)
        yield Process(self, cost * speed)
        self.open -= 1

    def ratios(self, slowdown, together=True):
        """Those of the rounds up to a verdict."""
        starts, ratios = [partial(self.start, 10), partial(self.start, 10 * slowdown)], []
        while len(ratios) < 40 and outcome(ratios, 0.05) == "inconclusive":
            old, new = play_round(starts, together, self.random)
            ratios.append(frame_ms(new) / frame_ms(old))
        return ratios

    def plain_threshold_fails(self, slowdown):
        old, new = (sum(self.frame(ms) for _ in range(100)) for ms in (10, 10 * slowdown))
        return new > 1.05 * old


@dataclass
class Process:
    machine: Machine
    cost: float

    def load(self):
        pass

    def take_turn(self, timings):
        timings.add(*repeat(lambda: [self.machine.frame(self.cost)], Duration(TURN_MS)).rows)


def verdicts(slowdown, count=50, together=True, **noise):
    machines = (Machine(seed, **noise) for seed in range(count))
    return Counter(outcome(machine.ratios(slowdown, together), 0.05) for machine in machines)


NOISES = [
    {"drift": 0.1},
    {"outliers": 0.1},
    {"correlated": 0.1},
    {"drift": 0.05, "outliers": 0.1, "correlated": 0.05, "processes": 0.015},
]


@pytest.mark.parametrize("noise", NOISES, ids=" ".join)
def test_noise_that_misleads_a_plain_threshold_does_not_mislead_the_gate(noise):
    assert sum(Machine(seed, **noise).plain_threshold_fails(1) for seed in range(50)) >= 8
    same, slower = verdicts(1, **noise), verdicts(1.1, **noise)
    assert (same["regression"], slower["pass"]) == (0, 0)
    assert min(same["pass"], slower["regression"]) >= 48


def test_a_clear_case_ends_at_the_first_chance_with_two_fresh_processes_a_round():
    machine = Machine(0)
    assert len(machine.ratios(1)) == FEWEST_ROUNDS == 6
    assert (machine.started, machine.most_open) == (12, 2)


def test_a_slowdown_of_just_the_margin_is_seldom_called_either_way():
    found = verdicts(1.05, count=100, processes=0.05, drift=0.02)
    assert found["inconclusive"] >= 90


def test_a_cost_of_starting_second_falls_on_neither_side():
    assert verdicts(1, count=5, unfair=0.2) == {"inconclusive": 5}


def test_a_device_is_never_open_twice():
    machine = Machine(0, drift=0.01)
    assert outcome(machine.ratios(1.1, together=False), 0.05) == "regression"
    assert machine.most_open == 1


def test_looking_after_every_round_errs_on_each_side_at_most_1_in_40():
    # Exactly, over every sequence of rounds that lie above or below the true median.
    by_count_below, wrong = np.ones(1), 0.0
    for rounds in range(1, 201):
        by_count_below = np.convolve(by_count_below, [0.5, 0.5])
        ranks = interval(range(rounds))
        missed = ranks[0] + 1 if ranks else 0
        wrong += by_count_below[:missed].sum()
        by_count_below[:missed] = 0
    assert 0.015 < wrong <= 0.025


def test_the_interval_is_symmetric_and_narrows():
    widths = []
    for rounds in (6, 20, 200):
        low, high = interval(np.linspace(-1, 1, rounds))
        assert low == pytest.approx(-high)
        widths.append(high - low)
    assert widths[0] == 2 > widths[1] > 2 * widths[2]
    assert interval([1.0] * 5) is None
