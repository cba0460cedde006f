"""The pass manager: its rounds, its records and its errors."""

import pytest

from edgeyard.errors import CompileError, InputError
from edgeyard.passes.core.manager import Changes, Pass, PassManager
from edgeyard.passes.fold.folding import editable
from edgeyard.passes.fold.linear_regions import linear_regions
from tests.graphs import Graph


def two_branches():
    g = Graph()
    x = g.input(1, 8, 6, 6)
    return editable(g.model(g.Add(g.conv(x, 8, 8), g.conv(x, 8, 8))))


def scripted(name, rewrites, calls):
    """A pass that reports these numbers of rewrites in turn, and then none."""
    counts = iter(rewrites)
    return Pass(name, lambda model: calls.append(name) or Changes(next(counts, 0)))


def test_a_pass_is_recorded_with_the_macs_before_and_after_it():
    changed = []
    manager = PassManager(two_branches(), changed.append)
    assert manager.apply(linear_regions, scripted("idle", [], [])) == 1
    (record,) = manager.records
    assert (record.before.macs, record.after.macs) == (2 * 8 * 8 * 9 * 36, 8 * 8 * 9 * 36)
    assert changed == [record.name] == ["fold BatchNorm and branches"]


@pytest.mark.parametrize(
    ("rewrites", "expected"),
    [(([], [], []), "abc"), (([], [1], []), "abca"), (([1] * 9, [1] * 9, []), "abcabcabc")],
)
def test_a_pass_runs_again_only_after_another_changed_the_graph(rewrites, expected):
    calls = []
    passes = [scripted(name, counts, calls) for name, counts in zip("abc", rewrites, strict=True)]
    PassManager(two_branches()).apply(*passes, rounds=3)
    assert "".join(calls) == expected


def test_a_pass_that_renames_an_output_fails():
    def rename(model):
        model.graph.outputs[0].name = "other"
        return Changes(1)

    with pytest.raises(CompileError, match=r"'rename' failed: it lost the output v2_0.*BatchNorm"):
        PassManager(two_branches()).apply(linear_regions, Pass("rename", rename))


def test_errors_reach_the_caller_unwrapped():
    def refuse(model):
        raise InputError("Change the option.")

    def stop(name):
        raise KeyError(name)

    with pytest.raises(InputError, match=r"^Change the option\.$"):
        PassManager(two_branches()).apply(Pass("refuse", refuse))
    with pytest.raises(KeyError, match="BatchNorm"):
        PassManager(two_branches(), stop).apply(linear_regions)
