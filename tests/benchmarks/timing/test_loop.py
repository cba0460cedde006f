"""The shared timing loop, on a fake clock."""

import random
from functools import partial

import pytest

from edgeyard.benchmarks.timing import loop
from edgeyard.benchmarks.timing.loop import Duration, quick_latencies, repeat, take_turns


@pytest.fixture
def work(monkeypatch):
    """`work(name, ms)` moves the clock on, and notes the name in `work.done`."""
    now = [0.0]

    def work(name, ms):
        now[0] += ms / 1000
        work.done += name

    work.done = ""
    monkeypatch.setattr(loop, "perf_counter", lambda: now[0])
    return work


def test_each_stage_gets_the_last_ones_result_and_its_own_time(work):
    stages = [lambda ms: work("a", ms) or 3 * ms, partial(work, "b")]
    assert loop.time_stages(stages, 2) == pytest.approx([2, 6])


@pytest.mark.parametrize(
    ("duration", "frames"),
    [(Duration(), 1), (Duration(25), 3), (Duration(25, fewest=5), 5), (Duration(99, most=4), 4)],
)
def test_a_run_ends_by_time_within_its_bounds_on_frames(duration, frames):
    assert repeat(lambda: [4, 6], duration).frames.tolist() == [[4, 6]] * frames


def test_turns_alternate_and_one_that_is_finished_drops_out(work):
    duration = Duration(95, fewest=4)
    frames = (partial(loop.time_call, partial(work, *x)) for x in (("a", 10), ("b", 60)))
    turns = [partial(repeat, frame, duration, turn_ms=15) for frame in frames]
    fast, slow = take_turns(turns, duration.is_over_for)
    assert work.done == "aab" * 4 + "aa"
    assert (fast.total_ms, slow.total_ms) == pytest.approx((100, 240))


def test_shuffled_turns_keep_their_own_timings(work):
    turns = [lambda own, ms=ms: own.add([work(str(ms), ms) or ms]) for ms in (1, 2)]
    timings = take_turns(turns, Duration(fewest=20).is_over_for, random.Random(0))
    assert {work.done[start : start + 2] for start in range(0, 40, 2)} == {"12", "21"}
    assert [each.total_ms for each in timings] == [20, 40]


def test_quick_latencies_leave_out_cold_calls_and_disturbed_ones(work):
    def call(name, ms):
        cold, disturbed = not work.done.endswith(name), len(work.done) % 12 < 4
        work(name, ms + 9 * cold + 50 * disturbed)

    calls = [partial(call, "a", 1), partial(call, "b", 3)]
    assert quick_latencies(calls) == pytest.approx([1, 3])


@pytest.mark.parametrize(("a", "b", "rounds"), [(0.1, 0.1, 200), (1, 59, 24), (900, 900, 7)])
def test_quick_latencies_take_a_bounded_time(work, a, b, rounds):
    quick_latencies([partial(work, "a", a), partial(work, "b", b)])
    assert work.done == "aabb" * rounds
