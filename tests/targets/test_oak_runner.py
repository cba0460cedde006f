"""The OAK-D runner, over a fake device."""

import dataclasses
import itertools
import json
import re
from pathlib import Path

import cv2
import depthai as dai
import numpy as np
import pytest

import edgeyard
from edgeyard.runtimes.backend import Settings
from edgeyard.runtimes.runner import open_backend
from tests import fake_oak, support, tiny

X = tiny.sample()


@pytest.fixture
def bundle(tiny_bundle):
    return tiny_bundle("oak", "fp16")


@pytest.fixture
def ewasr(ewasr_bundle):
    return ewasr_bundle("oak").path


def test_a_device_is_chosen_by_id_or_address(bundle, oak):
    for address, link in ((fake_oak.ID, "USB SUPER"), ("10.0.0.7", "Ethernet")):
        with edgeyard.load(bundle, device=address) as runner:
            assert runner.backend.device_facts()["link_speed"] == link
    assert oak.addresses == [fake_oak.ID, "10.0.0.7"]
    with pytest.raises(edgeyard.EdgeyardError, match=r"No OAK.*doctor"):
        edgeyard.load(bundle, device="1844301000")


@pytest.mark.parametrize("fault", ["unplugged", "silent"])
def test_a_lost_device_is_an_error_from_then_on(bundle, oak, monkeypatch, fault):
    with edgeyard.load(bundle) as runner:
        monkeypatch.setattr("edgeyard.targets.oak.backend.ANSWER_TIMEOUT_S", 0.05)
        oak.unplug() if fault == "unplugged" else setattr(oak, "silent", True)
        for _ in range(2):  # a late answer must not go to the next frame
            with pytest.raises(edgeyard.EdgeyardError, match=r"stopped working.*cable"):
                runner(x=X)
            oak.silent = False
        assert not oak.booted


@pytest.mark.parametrize(
    ("change", "message"), [({"gain": 1.1}, "probe"), ({"platform": dai.Platform.RVC4}, "MyriadX")]
)
def test_a_device_that_cannot_serve_is_refused_and_released(bundle, oak, change, message):
    vars(oak).update(change)
    with pytest.raises(edgeyard.EdgeyardError, match=message):
        edgeyard.load(bundle)
    assert not oak.booted


@pytest.mark.parametrize(
    ("facts", "threads"), [({}, 2), ({"shaves": 9}, 1), ({"working_bytes": 210 * 10**6}, 1)]
)
def test_two_threads_run_only_where_they_fit(bundle, oak, facts, threads):
    changed = {"target_facts": bundle.manifest.target_facts | facts}
    bundle = dataclasses.replace(bundle, manifest=bundle.manifest.model_copy(update=changed))
    open_backend(bundle, Settings()).close()
    assert oak.pipelines[0]._nodes[0]._threads == threads


def test_the_camera_sees_to_its_edges_in_rgb(ewasr, oak):
    oak.scene[:8, :4] = (255, 0, 0)  # a red buoy in the corner that 1080p crops
    with edgeyard.load(ewasr, camera=True) as runner:
        (frame,) = itertools.islice(runner.frames(), 1)
    assert frame.shape == (72, 96, 3)
    assert frame[0, 0].tolist() == pytest.approx([255, 0, 0], abs=4)


def test_run_takes_the_camera_and_a_horizon(ewasr, oak, cli, tmp_path):
    oak.scene, horizon = support.scene(72, 96)
    cv2.imwrite(str(tmp_path / "horizon.png"), horizon)
    command = ("run", ewasr, "camera", "-o", tmp_path / "out", "--frames", 2)
    assert (cli(*command).status, oak.addresses) == (2, [])
    assert cli(*command, "--horizon", tmp_path / "horizon.png").status == 0
    masks = [cv2.imread(str(path), 0) for path in (tmp_path / "out/masks").iterdir()]
    assert not oak.booted
    with edgeyard.load(ewasr, camera=True) as runner:
        frame = next(runner.frames())
    expected = support.run(edgeyard.Bundle.open(ewasr), image=frame, imu=horizon)["mask"]
    assert len(masks) == 2
    assert np.mean(masks[0] == expected) > 0.995


def test_ctrl_c_ends_a_cameras_run_and_keeps_its_answers(ewasr, oak, cli, tmp_path, monkeypatch):
    def two_frames(backend):
        yield from [oak.scene] * 2
        raise KeyboardInterrupt

    monkeypatch.setattr("edgeyard.targets.oak.backend.OakBackend.frames", two_frames)
    cv2.imwrite(str(horizon := tmp_path / "horizon.png"), oak.scene)
    done = cli("run", ewasr, "camera", "-o", tmp_path / "out", "--horizon", horizon)
    assert (done.status, len(list((tmp_path / "out/masks").iterdir())), oak.booted) == (0, 2, False)


def test_camera_timing_waits_for_the_same_device_to_restart(ewasr, oak):
    oak.away_after_closing = 1
    with edgeyard.load(ewasr) as runner:
        feeds = runner.bundle.probe()[0]
        assert min(runner.backend.time_from_camera(feeds, 1)) > 0
        assert "logits" in runner.backend.infer(feeds)
    assert oak.addresses == [None, *[fake_oak.ID] * 6]


def test_the_manuals_program_runs(ewasr, oak, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/oak.md").read_text()
    program = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[-1]
    oak.scene, horizon = support.scene(64, 96)
    monkeypatch.chdir(ewasr.parent)
    program = program.replace("ewasr-oak", ewasr.name).replace("(512, 384)", "(96, 64)")
    exec(program, names := {"horizon": horizon})
    with edgeyard.load(ewasr, emulate=True) as runner:
        expected = runner.backend.infer(runner.preprocess({"image": oak.scene, "imu": horizon}))
    assert support.relative_error(names["logits"], expected["logits"]) < 2e-3


def test_bench_follows_the_papers_method_one_bundle_at_a_time(ewasr, bundle, oak, cli, tmp_path):
    done = cli("bench", ewasr, bundle.path, "--runs", 3, "--json", tmp_path / "r.json")
    assert done.status == 0
    wired = [
        (x._nodes[0]._threads, x._nodes[0].inputs) for x in oak.pipelines if x._nodes[0].inputs
    ]
    assert [(threads, x["image"]._waiting.getMaxSize()) for threads, x in wired] == [(1, 1), (2, 1)]
    with_frames, without = json.loads((tmp_path / "r.json").read_text())["results"]
    device = with_frames["device"]
    assert min(device["camera_fps"], device["camera_latency_ms"]) > 0
    assert (device["link_speed"], device["temperature_c"]) == ("USB SUPER", 51.5)
    assert (without["device"]["camera_fps"], without["power"]) == (None, None)
    assert "Power was not measured: the camera has no power sensor" in done.out
    # The fresh process has no fake, and so shows what a failure there does.
    assert "Load time was not measured" in done.out
