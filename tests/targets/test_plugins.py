"""A target from another package works with no edit here, and a broken one harms no other."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import edgeyard
from edgeyard.runtimes import registry
from tests import plugins, tiny

BROKEN = {
    "crashes.py": "raise RuntimeError('no driver')",
    "exits.py": "raise SystemExit('bye')",
    "odd.py": """
from edgeyard.options import Options
from edgeyard.runtimes.target import Target

class Clashing(Options):
    host: str = ""

class Faulty(Target):
    meters = board_facts = lambda self: 1 / 0

CLASH = Target("clash", 17, ("fp32",), True, run_options=Clashing)
FAULTY = Faulty("faulty", 17, ("fp32",), True)
""",
}


def succeeds(done):
    assert done.status == 0, done.err
    return done.out


def test_a_toy_target_is_exported_run_benched_profiled_and_doctored(toy_target, tmp_path):
    cli, model, bundle = toy_target.cli, tmp_path / "m.onnx", tmp_path / "b"
    model.write_bytes(tiny.graph())
    succeeds(cli("export", model, "--target", "toy", "--effort", 7, "-o", bundle))
    exported = edgeyard.Bundle.open(bundle)
    assert exported.file("model.toy").read_text() == "effort 7"
    assert (exported.manifest.target, exported.manifest.target_facts) == ("toy", {"effort": 7})

    np.savez(tmp_path / "in.npz", x=tiny.sample())
    ran = succeeds(cli("run", bundle, tmp_path / "in.npz", "--unit", 2, "-o", tmp_path / "out"))
    (answer,) = (tmp_path / "out").rglob("*.npz")
    assert "toy unit 2" in ran
    assert np.allclose(np.load(answer)["y"], tiny.answer(tiny.sample()), atol=1e-5)

    succeeds(cli("bench", bundle, "--runs", 2, "--unit", 3, "--json", tmp_path / "r.json"))
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert (result["runtime"], result["load_ms"] > 0) == ("toy unit 3", True)

    profiled = succeeds(cli("profile", bundle, "--runs", 1, "--unit", 1))
    assert ("toy unit 1" in profiled, "0.500" in profiled) == (True, True)
    assert re.search(r"run on toy +yes +4 units", succeeds(cli("doctor")))


def test_its_options_are_in_the_project_file_and_refused_elsewhere(toy_target, tmp_path):
    (tmp_path / "m.onnx").write_bytes(tiny.graph())
    project = tmp_path / "edgeyard.yaml"
    project.write_text("model: m.onnx\nbundles:\n  a: {target: toy, effort: 4}\n  b: {}\n")
    succeeds(toy_target.cli("export", "--config", project, "-o", tmp_path))
    assert (tmp_path / "a/model.toy").read_text() == "effort 4"
    for bundle, message in (("a", "--unit cannot be '-1'"), ("b", "'unit' needs a bundle for toy")):
        done = toy_target.cli("bench", tmp_path / bundle, "--unit=-1")
        assert (done.status, message in done.err) == (2, True), done.err


def test_the_manual_shows_the_toy_as_it_is_tested():
    page = (Path(__file__).parents[2] / "docs/targets.md").read_text()
    shown = [block.partition("\n")[2] for block in re.findall(r"```python\n(.*?)```", page, re.S)]
    assert shown == [path.read_text() for path in sorted(plugins.TOY.rglob("*.py"))]


def test_broken_targets_say_why_and_leave_the_others_working(tmp_path):
    places = {name: f"{name}:TARGET" for name in ("crashes", "exits", "absent")}
    places |= {"clash": "odd:CLASH", "faulty": "odd:FAULTY", "misnamed": "odd:FAULTY"}
    cli = plugins.install(tmp_path, "broken", BROKEN, oak="odd:FAULTY", **places).cli
    succeeds(cli("bench", tiny.bundle(tmp_path / "good").path, "--runs", 2))
    done = cli("bench", tiny.bundle(tmp_path / "bad", "crashes").path)
    assert (done.status, "no driver" in done.err, "Traceback" in done.err) == (2, True, False)
    report = succeeds(cli("doctor"))
    assert re.search(r"run on onnxruntime +yes", report)
    assert set(re.findall(r"^use (\w+) +no", report, re.M)) == {"oak", *places}


def test_a_bundle_for_an_unknown_target_can_only_be_described_and_emulated(cli, tmp_path):
    bundle = tiny.bundle(tmp_path / "b", "hailo").path
    for command in (["bench"], ["profile"], ["build"], ["bench", "--host", "never-contacted"]):
        done = cli(*command, bundle)
        assert (done.status, "unknown target 'hailo'. Install" in done.err) == (2, True), done.err
    assert "hailo" in succeeds(cli("info", bundle))
    with edgeyard.load(bundle, emulate=True) as runner:
        assert np.allclose(runner(x=tiny.sample())["y"], tiny.answer(tiny.sample()), atol=1e-5)


def test_an_install_from_before_the_entry_points_is_told_to_install_again(tmp_path):
    # Of two records of one distribution, Python reads the first on its path.
    (record := tmp_path / "edgeyard-0.1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: edgeyard\nVersion: 0.1.0\n")
    for command in (["bench", tiny.bundle(tmp_path / "b").path], ["doctor"]):
        done = plugins.Installed(tmp_path).cli(*command)
        assert (done.status, "Traceback" in done.err) == (2, False), done.err
        assert "pip install -e ." in done.err


def test_loading_a_bundle_imports_no_other_target(tmp_path):
    script = "import sys, edgeyard; edgeyard.load(sys.argv[1]); print(*sys.modules)"
    loaded = succeeds(plugins.Installed(tmp_path).python("-c", script, tiny.bundle(tmp_path).path))
    assert set(re.findall(r"edgeyard\.targets\.(\w+)", loaded)) == {"onnxruntime"}


def test_a_wrong_name_or_option_is_named(tiny_bundle):
    with pytest.raises(edgeyard.InputError, match="Choose from oak, onnx"):
        registry.get_target("trt")
    with pytest.raises(edgeyard.InputError, match="oak target has no option 'jetpack'"):
        registry.get_target("oak").configured(jetpack="6.2")
    with pytest.raises(edgeyard.InputError, match="Did you mean 'device'"):
        edgeyard.load(tiny_bundle(), devise="1")
