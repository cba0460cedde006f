import sys

import edgeyard
from edgeyard.models.builtins import BUILTINS


def test_version_and_models(cli):
    assert cli("--version").out == f"edgeyard {edgeyard.__version__}\n"
    assert all(name in cli("models").out for name in BUILTINS)


def test_info_shows_the_passes_the_checks_and_the_near_misses(cli, ewasr_bundle):
    shown = cli("info", ewasr_bundle("oak").path, "--explain").out
    for text in (
        "fold BatchNorm and branches",
        "MACs",
        "Emulated",
        "Compiled",
        "the blob on a device",
        "ReLU between",
    ):
        assert text in shown


def test_info_on_a_bundle_that_records_no_check(cli, tiny_bundle):
    outcome = cli("info", tiny_bundle().path)
    assert (outcome.status, "Graph inputs" in outcome.out) == (0, True)


def test_a_missing_extra_is_named(cli, ewasr_bundle, monkeypatch):
    path = ewasr_bundle("openvino").path
    monkeypatch.setitem(sys.modules, "openvino", None)
    outcome = cli("bench", path)
    assert (outcome.status, "'openvino' extra" in outcome.err) == (2, True)


def test_a_file_system_error_has_no_traceback(cli, ewasr_bundle, tmp_path):
    (tmp_path / "file").touch()
    outcome = cli("bench", ewasr_bundle().path, "--runs", 1, "--json", tmp_path / "file/r.json")
    assert outcome.status == 2
    assert outcome.err.splitlines()[-1].startswith("Error: File exists")
