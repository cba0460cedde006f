"""A score belongs to a whole bundle, and not to its graph."""

import json
import shutil
from pathlib import Path

import pytest

import edgeyard
from edgeyard.bundle import seal

STORED = Path(__file__).parents[2] / "stored"


def refitted(out, fit, **changes):
    """The stored bundle's graph, behind that fit."""
    manifest = edgeyard.Bundle.open(shutil.copytree(STORED / "bundle-1", out)).manifest
    task = manifest.task.model_copy(
        update={"frame": manifest.task.frame.model_copy(update={"fit": fit})}
    )
    return seal(out, manifest.model_copy(update={"task": task, **changes}))


def edited(source, path, change):
    fields = json.loads(source.read_text())
    change(fields)
    path.write_text(json.dumps(fields))
    return path


def accuracy(candidate, scores, baseline=None):
    verdict = edgeyard.check(
        baseline or candidate, candidate, min_accuracy=0.1, evaluation=scores, rounds=6
    )
    return verdict.limits[0], " ".join(verdict.notes)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two bundles that differ only in their fit, each one's timing, and scores of 90% and 20%."""
    folder = tmp_path_factory.mktemp("twins")
    bundles = [refitted(folder / fit, fit, format_version=2) for fit in ("stretch", "letterbox")]
    for bundle in bundles:
        edgeyard.bench(bundle, runs=30, latency_only=True).save(f"{bundle.path}.json")
    evaluation = edgeyard.evaluate(*bundles, data="synthetic:2")
    for scored, score in zip(evaluation.results, (0.9, 0.2), strict=True):
        scored.scores["mIoU"] = score
    evaluation.save(folder / "scores.json")
    return folder


def test_each_bundle_gets_its_own_score(twins, tmp_path):
    files = [twins / f"{name}.json" for name in ("stretch", "letterbox", "scores")]
    assert [accuracy(timing, files[2])[0].measured for timing in files[:2]] == [0.9, 0.2]
    page = edgeyard.report(*files, out=tmp_path / "r.html").read_text()
    assert "stretch: 90.00%" in page and "letterbox: 20.00%" in page


def test_every_result_carries_the_id(twins):
    bundle, timing = edgeyard.Bundle.open(twins / "stretch"), twins / "stretch.json"
    ids = {
        edgeyard.profile(bundle, runs=1).bundle_id,
        edgeyard.check(timing, timing).candidate.bundle_id,
        *(
            json.loads(x.read_text())["results"][0]["bundle_id"]
            for x in (timing, twins / "scores.json")
        ),
    }
    assert ids == {bundle.manifest.id} != {edgeyard.Bundle.open(twins / "letterbox").manifest.id}


def test_an_old_score_that_fits_one_old_bundle_is_used_and_says_how(tmp_path):
    timing, scores = STORED / "bench-1.json", STORED / "eval-1.json"
    limit, notes = accuracy(timing, scores)
    assert (limit.measured, "matched by its name" in notes) == (
        pytest.approx(0.292, abs=1e-3),
        True,
    )
    page = edgeyard.report(timing, scores, out=tmp_path / "r.html").read_text()
    assert "bundle-1: 29.22%" in page and "matched by its name" in page


@pytest.mark.parametrize("case", ["two scores", "two bundles", "another name", "a new bundle"])
def test_an_old_score_is_never_guessed(twins, tmp_path, case):
    timing, scores, baseline = STORED / "bench-1.json", STORED / "eval-1.json", None

    def renamed(source, name):
        return edited(source, tmp_path / "t.json", lambda x: x["results"][0].update(bundle=name))

    if case == "two scores":
        other = json.loads(scores.read_text())["results"][0] | {"scores": {"mIoU": 0.9}}
        scores = edited(scores, tmp_path / "s.json", lambda x: x["results"].append(other))
    elif case == "two bundles":
        baseline = renamed(timing, "other")
    elif case == "another name":
        timing = renamed(timing, "other")
    else:
        timing = renamed(twins / "letterbox.json", "bundle-1")
    limit, notes = accuracy(timing, scores, baseline)
    assert (limit.met, limit.measured, "is ambiguous" in notes) == (False, None, True)
    files = filter(None, (timing, scores, baseline))
    page = edgeyard.report(*files, out=tmp_path / "r.html").read_text()
    assert "is ambiguous" in page and "No accuracy against latency" in page


def test_models_whose_classes_are_in_another_order_are_not_scored_together(twins, tmp_path):
    bundle = refitted(tmp_path / "b", "stretch")
    task = bundle.manifest.task.model_copy(update={"classes": bundle.manifest.task.classes[::-1]})
    seal(bundle.path, bundle.manifest.model_copy(update={"task": task}))
    with pytest.raises(edgeyard.InputError, match="in another place"):
        edgeyard.evaluate(twins / "stretch", bundle, data="synthetic:2")
