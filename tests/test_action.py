"""The Action's script, run by bash as a runner does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import tiny
from tests.results import measured, store, tiny_bundle

ROOT = Path(__file__).parents[1]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return measured(tiny_bundle(tmp_path_factory.mktemp("action") / "net", side=8))


class Project:
    """A repository whose export copies a stored result, so that its speed can be chosen."""

    def __init__(self, folder, report):
        self.folder, self.report, self.work = folder, report, folder / "work"
        self.work.mkdir()
        self.git("init")
        self.git("remote", "add", "origin", self.work)
        self.pinned = self.commit(10)

    def git(self, *arguments):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        command = ["git", *author, *arguments]
        return subprocess.check_output(command, cwd=self.work, text=True).strip()

    def commit(self, ms):
        self.git("add", store(self.work / "speed.json", self.report, ms=ms))
        self.git("commit", "--allow-empty", "-m", "Change the model")
        return self.git("rev-parse", "HEAD")

    def run(self, **given):
        """The exit status, the verdict, and the job's summary."""
        step, summary, output = ACTION["runs"]["steps"][-1], self.folder / "s", self.folder / "o"
        inputs = {name: about.get("default") for name, about in ACTION["inputs"].items()}
        inputs |= {"baseline": self.pinned, "export": 'cp speed.json "$BUNDLE"'} | given
        variables = {
            name: inputs[text.strip("${} ").removeprefix("inputs.")]
            for name, text in step["env"].items()
        } | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RUNNER_TEMP": str(self.folder),
            "GITHUB_STEP_SUMMARY": str(summary),
            "GITHUB_OUTPUT": str(output),
        }
        summary.write_text("")
        output.write_text("")
        command = ["bash", "-eo", "pipefail", "-c", step["run"]]
        status = subprocess.run(command, cwd=self.work, env=os.environ | variables).returncode
        outputs = dict(line.split("=", 1) for line in output.read_text().splitlines())
        return status, outputs.get("verdict"), summary.read_text()


@pytest.fixture
def project(tmp_path, report):
    return Project(tmp_path, report)


def test_small_slowdowns_add_up_to_a_failure(project):
    project.commit(10.3)
    assert project.run()[:2] == (0, "pass")
    project.commit(10.65)
    status, verdict, summary = project.run(inconclusive="pass")
    assert (status, verdict, summary.count("### Regression")) == (1, "regression", 1)
    assert len(project.git("worktree", "list").splitlines()) == 1


def test_an_inconclusive_run_is_repeated_and_fails_unless_let_through(project):
    project.commit(10.5)
    status, verdict, summary = project.run()
    assert (status, verdict, summary.count("### Inconclusive")) == (3, "inconclusive", 2)
    assert project.run(inconclusive="pass", attempts="1")[:2] == (0, "inconclusive")


def test_a_stored_baseline_with_limits(project):
    status, _, summary = project.run(baseline="speed.json", options="--rounds 9\n--min-fps 500")
    assert (status, "NOT MET" in summary) == (1, True)


def test_each_bundle_of_a_project_file_is_checked_against_its_own_baseline(project):
    (project.work / "net.onnx").write_bytes(tiny.graph())
    file = project.work / "edgeyard.yaml"
    file.write_text("model: net.onnx\nbundles: {one: {}, two: {}, camera: {target: oak}}")
    project.git("add", "net.onnx", file)
    given = {"export": "", "config": file.name, "baseline": project.commit(10), "attempts": "1"}
    given |= {"bundles": "one two", "options": "--rounds 6 --min-fps 1e9"}

    status, verdict, summary = project.run(**given)

    assert (status, verdict, summary.count("NOT MET")) == (1, "regression", 2)
    assert [x for x in summary.splitlines() if x.startswith("## ")] == ["## one", "## two"]
    saved = project.folder.glob("edgeyard.*/results/*/check.json")
    assert sorted(path.parent.name for path in saved) == ["one", "two"]


def test_a_bundle_with_no_baseline_fails_the_job(project):
    (project.work / "net.onnx").write_bytes(tiny.graph())
    (project.work / "edgeyard.yaml").write_text("model: net.onnx\nbundles: {new: {}}")
    (project.work / "speeds").mkdir()
    assert project.run(export="", config="edgeyard.yaml", baseline="speeds")[:2] == (2, None)


@pytest.mark.parametrize(
    "given",
    [
        {"baseline": "HEAD"},
        {"attempts": "0"},
        {"inconclusive": "yes"},
        {"export": "exit 2"},
        {"export": ""},
        {"config": "edgeyard.yaml"},
        {"export": "", "config": "$(touch ran)"},
        {"margin": "$(touch ran)", "options": "; touch ran"},
    ],
    ids=" ".join,
)
def test_bad_inputs_fail_with_no_verdict_and_stay_text(project, given):
    assert project.run(**given) == (2, None, "")
    assert not (project.work / "ran").exists()


def test_no_input_is_pasted_into_a_script_and_the_examples_use_only_ours():
    assert not any("${{" in step["run"] for step in ACTION["runs"]["steps"])
    examples = [yaml.safe_load(path.read_text()) for path in ROOT.glob("examples/*.yml")]
    assert len(examples) == 2
    for example in examples:
        (step,) = (x for x in example["jobs"]["check"]["steps"] if "edgeyard" in x["uses"])
        assert {"baseline", "export"} <= step["with"].keys() <= ACTION["inputs"].keys()
