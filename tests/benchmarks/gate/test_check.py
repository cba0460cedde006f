import json
import shutil
from contextlib import nullcontext
from xml.etree import ElementTree

import pytest

import edgeyard
from edgeyard.benchmarks import machine
from edgeyard.benchmarks.gate import compared_runs, timing_process
from edgeyard.benchmarks.gate.growth import grown
from edgeyard.benchmarks.profile.records import Block
from edgeyard.benchmarks.results import Device, Thermal
from edgeyard.benchmarks.timing import process
from edgeyard.errors import PrerequisiteError
from tests.results import POWER, measured, store, store_scores, tiny_bundle

HOT = Thermal(throttled=True, throttled_by=["cpufreq"])


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    return tiny_bundle(tmp_path_factory.mktemp("check") / "light").path


@pytest.fixture(scope="module")
def heavy(light):
    return tiny_bundle(light.with_name("heavy"), head=8).path


@pytest.fixture(scope="module")
def report(light):
    return measured(light)


@pytest.fixture
def stored(report, tmp_path):
    return lambda name="old", **changes: store(tmp_path / f"{name}.json", report, **changes)


@pytest.fixture
def steady_clock(monkeypatch, report):
    """A bundle takes 10 ms a frame, unless `ms` has its name, and needs no process."""

    class Steady(nullcontext):
        ms = None

        def __init__(self, bundle, settings, frame_size):
            super().__init__(self)
            self.frame = [0, (self.ms or {}).get(bundle.path.name, 10.0), 0]
            self.loaded = timing_process.RunSettings(
                report.results[0].runtime, settings.threads, None, None
            )

        def load(self):
            pass

        def take_turn(self, timings):
            timings.add(self.frame)

    monkeypatch.setattr(compared_runs, "TimingProcess", Steady)


def test_a_slower_bundle_fails_in_every_format_and_its_block_is_named(cli, light, heavy, tmp_path):
    files = {name: tmp_path / name for name in ("json", "markdown", "junit")}
    done = cli("check", light, heavy, "--threads", 1, *(f"--{x}={files[x]}" for x in files))
    saved = json.loads(files["json"].read_text())
    assert (done.status, saved["verdict"]) == (1, "regression")
    assert 1.05 < saved["interval"][0] <= saved["ratio"] <= saved["interval"][1]
    assert (saved["baseline"]["nodes"], saved["candidate"]["nodes"]) == (6, 20)
    assert saved["grew"][0]["candidate"]["name"] == "head.fuse.conv"
    for text in (done.out, files["markdown"].read_text()):
        assert "Regression: latency +" in text
        assert "head.fuse.conv" in text
    suite = ElementTree.parse(files["junit"]).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("1", "1", "0")


def test_the_verdict_rests_on_time_alone(steady_clock, light, heavy):
    verdict = edgeyard.check(light, heavy)
    assert verdict.candidate.macs > 5 * verdict.baseline.macs
    assert (verdict.verdict, verdict.rounds, verdict.grew) == ("pass", 6, ())


@pytest.mark.parametrize(
    ("ms", "margin", "status"),
    [(10.3, "5%", 0), (5, "5%", 0), (11, "5%", 1), (11, "20", 0), (10.5, "5%", 3)],
)
def test_two_stored_results(cli, stored, ms, margin, status):
    assert cli("check", stored(), stored("new", ms=ms), "--margin", margin).status == status


def test_a_device_with_no_profiler_has_its_blocks_named_by_macs(
    steady_clock, light, heavy, monkeypatch
):
    def no_profiler(*_):
        raise PrerequisiteError("There is no profiler.")

    monkeypatch.setattr("edgeyard.benchmarks.profile.blocks._time_layers", no_profiler)
    monkeypatch.setattr(compared_runs.TimingProcess, "ms", {"heavy": 12})
    verdict = edgeyard.check(light, heavy)
    named = [(pair.candidate.name, pair.candidate.ms) for pair in verdict.grew]
    assert named == [("(inference)", 12), ("head.fuse.conv", None)]
    assert "named by their MACs" in verdict.notes[0]


def test_either_side_may_be_stored(steady_clock, light, stored):
    faster = stored(ms=8)
    slower = edgeyard.check(faster, light, threads=1)
    assert (slower.verdict, slower.grew[0].candidate.name) == ("regression", "(inference)")
    assert edgeyard.check(light, faster, threads=1).verdict == "pass"


def test_a_short_stored_result_is_inconclusive_and_no_pass_in_junit(cli, stored, tmp_path):
    done = cli("check", stored(), stored("new", frames=9), "--junit", tmp_path / "j.xml")
    assert (done.status, "ran out after 3 rounds" in done.out) == (3, True)
    assert ElementTree.parse(tmp_path / "j.xml").find(".//testcase/error") is not None


@pytest.mark.parametrize(
    ("changes", "condition", "named"),
    [
        ({"machine": {"hardware": "Orin Nano"}}, "hardware", "Orin Nano"),
        ({"device": Device(name="Orin", dla_core=0)}, "hardware", "Orin, DLA"),
        ({"machine": {"power_mode": "15W"}}, "power-mode", "15W"),
        ({"machine": {"clocks_pinned": True}}, "power-mode", "pinned"),
        ({"runtime": "onnxruntime 0.9"}, "runtime", "onnxruntime 0.9"),
        ({"threads": 7}, "threads", "baseline: 7; candidate: 1"),
        ({"frame_size": (1080, 1920)}, "frame-size", "1080x1920"),
    ],
)
def test_a_result_taken_otherwise_is_refused_by_name(cli, stored, changes, condition, named):
    files = (
        stored(**{"machine": {"clocks_pinned": None}} | changes),
        stored("new", machine={"clocks_pinned": None}, device=Device(name="Orin")),
    )
    other = "threads" if condition == "runtime" else "runtime"
    refused = cli("check", *files, "--allow-different", other)
    assert (refused.status, refused.out) == (2, "")
    assert named in refused.err
    assert f"--allow-different {condition}" in refused.err
    allowed = cli("check", *files, "--allow-different", condition)
    assert (allowed.status, named in allowed.out) == (0, True)


def test_a_real_worker_is_compared_with_what_bench_stored(light, stored):
    with pytest.raises(
        edgeyard.InputError, match=r"differ in threads \(baseline: 1; candidate: 2\)\."
    ):
        edgeyard.check(stored(), light, threads=2)


def test_a_throttled_run_is_refused(steady_clock, light, stored, monkeypatch):
    for pair in ((stored("hot", thermal=HOT), light), (stored(), stored("hot", thermal=HOT))):
        with pytest.raises(edgeyard.InputError, match=r"throttled \(cpufreq\).*hot.json"):
            edgeyard.check(*pair, threads=1)
    monkeypatch.setattr(machine.ThermalMonitor, "thermal", HOT)
    with pytest.raises(edgeyard.InputError, match=r"throttled \(cpufreq\).*light"):
        edgeyard.check(stored(), light, threads=1)
    assert "throttled" in edgeyard.check(light, light).notes[0]


def test_one_of_several_stored_results_is_found_by_name(steady_clock, light, heavy, stored):
    path, fields = stored(ms=5), json.loads(stored("other", bundle="other").read_text())
    fields["results"] += json.loads(path.read_text())["results"]
    path.write_text(json.dumps(fields))
    assert edgeyard.check(path, light, threads=1).ratio == pytest.approx(2, rel=0.02)
    with pytest.raises(edgeyard.InputError, match="results for other, light"):
        edgeyard.check(path, heavy, threads=1)


@pytest.mark.parametrize(
    ("changes", "limit", "status", "shown"),
    [
        ({}, ("--max-p99-ms", 10.2), 0, "10.09"),
        ({}, ("--max-p99-ms", 10), 1, "NOT MET"),
        ({"frames": 60}, ("--max-p99-ms", 99), 1, "not measured: it takes 100 frames"),
        ({}, ("--min-fps", 99), 0, "99.5"),
        ({}, ("--min-fps", 100), 1, "NOT MET"),
        ({"power": POWER}, ("--max-joules", 0.09), 0, "0.08"),
        ({"power": POWER}, ("--max-joules", 0.07), 1, "NOT MET"),
        ({"not_measured": {"power": "no meter"}}, ("--max-joules", 9), 1, "not measured: no meter"),
        ({}, ("--min-accuracy", "1%"), 1, "not measured: give --eval"),
    ],
)
def test_limits(cli, stored, changes, limit, status, shown):
    done = cli("check", stored(), stored("new", **changes), *limit)
    assert (done.status, shown in done.out) == (status, True)


def test_limits_on_a_bundle_come_from_a_run_of_its_own(steady_clock, light):
    verdict = edgeyard.check(light, light, threads=1, max_p99_ms=1e6, min_fps=1e9)
    assert [(x.met, x.measured > 0) for x in verdict.limits] == [(True, True), (False, True)]
    assert (verdict.latency, verdict.verdict) == ("pass", "regression")


@pytest.mark.parametrize(
    ("scored", "options", "status", "shown"),
    [
        ({}, ["89%"], 0, "mIoU against labels, on some frames"),
        ({}, ["91"], 1, "NOT MET"),
        ({}, ["60%", "--score", "F1"], 1, "0.5"),
        ({}, ["1%", "--score", "top-1"], 1, "holds only mIoU, F1"),
        ({"emulated": True}, ["1%"], 1, "only emulated scores"),
        ({"bundle_id": "0" * 16}, ["1%"], 1, "no scores for the candidate"),
    ],
)
def test_accuracy_limits(cli, stored, report, tmp_path, scored, options, status, shown):
    scores = store_scores(tmp_path / "scores.json", report, scored)
    done = cli("check", stored(), stored(), "--eval", scores, "--min-accuracy", *options)
    assert (done.status, shown in done.out) == (status, True)


def test_a_device_bundle_is_never_timed_on_the_emulator(cli, light, tmp_path):
    done = cli("check", light, tiny_bundle(tmp_path / "gpu", "tensorrt", side=8).path)
    assert (done.status, done.out, "TensorRT is not available" in done.err) == (2, "", True)


def test_a_damaged_bundle_and_a_crash_are_errors_and_not_verdicts(
    cli, light, tmp_path, monkeypatch
):
    damaged = shutil.copytree(light, tmp_path / "damaged")
    (damaged / "model.onnx").write_bytes(b"")
    done = cli("check", damaged, damaged)
    assert (done.status, "differs from the file" in done.err) == (2, True)
    assert "Traceback" not in done.err
    monkeypatch.setattr(process, "_PROGRAM", "raise SystemExit(9)")
    done = cli("check", light, light)
    assert (done.status, "ended with status 9" in done.err) == (2, True)


@pytest.mark.parametrize(
    "options",
    [
        ["--margin", "0.1"],
        ["--min-accuracy", "0.9"],
        ["--min-accuracy", "1"],
        ["--min-accuracy", "1.0"],
        ["--margin", "nan%"],
        ["--margin", "-1%"],
        ["--margin", "some"],
        ["--rounds", "5"],
        ["--max-p99-ms", "nan"],
        ["--min-accuracy", "101%"],
        ["--score", "F1"],
        ["--score", "water edge (px)", "--min-accuracy", "1%"],
        ["--allow-different", "throttling"],
        ["--json", "old.json"],
        ["--json", "."],
    ],
    ids=" ".join,
)
def test_bad_options_are_refused_and_nothing_is_lost(cli, stored, options, monkeypatch):
    path = stored()
    before = path.read_bytes()
    monkeypatch.chdir(path.parent)
    done = cli("check", path, path, *options)
    assert (done.status, done.out, path.read_bytes()) == (2, "", before)


def test_a_misspelt_limit_is_refused(stored):
    with pytest.raises(edgeyard.InputError, match="no option 'min_fsp'"):
        edgeyard.check(stored(), stored(), min_fsp=1000)


def test_names_stay_text(cli, stored, tmp_path):
    name, markdown, junit = "a|b <i>\x01\n[c](d)", tmp_path / "m.md", tmp_path / "j.xml"
    cli("check", stored(), stored("new", bundle=name), "--markdown", markdown, "--junit", junit)
    assert r"| a\|b \<i\>  \[c\](d) (stored) |" in markdown.read_text()
    assert ElementTree.parse(junit).find(".//testcase").get("classname") == "a|b <i>  [c](d)"


@pytest.mark.parametrize(
    ("after", "named"),
    [
        ({"a.x": 4}, ["a.x"]),
        ({"a.x": 2, "b.0": 3}, ["b.0", "a.x"]),
        ({f"b.{index}": 1.2 for index in range(8)}, ["b"]),
        ({"c.new.conv": 1, "c.new.act": 1}, ["c"]),
    ],
)
def test_the_innermost_blocks_that_hold_the_growth_are_named(light, stored, after, named):
    before = dict.fromkeys(["a.x", "a.y", *(f"b.{index}" for index in range(8))], 1)
    summary, profile = edgeyard.check(stored(), stored()).baseline, edgeyard.profile(light, 1, 1)
    summaries, profiles = [], []
    # The machine was slower for the whole of the second profile.
    for times, noise in ((before, 1), (before | after, 1.5)):
        modules = [Block(name=name, nodes=1, ms=noise * ms) for name, ms in times.items()]
        profiles.append(profile.model_copy(update={"modules": modules}))
        summaries.append(
            summary.model_copy(update={"stages_ms": {"inference": sum(times.values())}})
        )
    assert [pair.candidate.name for pair in grown(summaries, profiles)] == named
