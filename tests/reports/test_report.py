import csv
import html
import json
import re
import shutil
import subprocess

import pytest

import edgeyard
from tests.browser import chromium
from tests.results import POWER, measured, store, store_scores, tiny_bundle

ODD_NAME = "=1+1 <img src=x>"
# Runs in a page that frames the report, since the report allows no script.
INSPECT = """
const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
const centre = (e) => (({x, y, width, height}) => [x + width / 2, y + height / 2])(
    e.getBoundingClientRect());
const inside = (e) => {
    const a = e.getBoundingClientRect(), b = e.closest("svg").getBoundingClientRect();
    return a.left > b.left - 1 && a.right < b.right + 1
        && a.top > b.top - 1 && a.bottom < b.bottom + 1;
};
const rows = () => all(".name").filter((e) => e.checkVisibility()).map((e) => e.textContent);
const before = rows();
all("#blocks summary").find((e) => e.textContent.includes("head.fuse")).click();
document.body.textContent = JSON.stringify({
    charts: all("svg").filter((e) => e.clientWidth > 300).map((e) => e.getAttribute("aria-label")),
    outside: all("svg > *").filter((e) => !inside(e)).map((e) => e.outerHTML),
    dots: Object.fromEntries(all("#results circle").map((e) => [e.textContent, centre(e)])),
    commits: all("#trend text").map((e) => e.textContent).filter((text) => /^[a-c]{7}/.test(text)),
    opened: rows().filter((name) => !before.includes(name)),
    foreign: all("[src], [href], script").length,
    scrolls: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    text: page.body.innerText,
});
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    bundle = tiny_bundle(folder / "net")
    report = measured(bundle)
    power = POWER.model_copy(update={"series": ((-1, 2), (0, 2), (0.1, 8), (5, 8))})
    commits = {
        letter: store(
            folder / f"{letter}.json",
            report,
            ms=10 + day,
            machine={"git_commit": letter * 40, "time": f"2026-01-0{day}T00:00:00+00:00"},
            power=power,
        )
        for day, letter in enumerate("bca", 1)
    }
    odd = {"bundle_id": "1" * 16}
    edgeyard.profile(bundle, 1, 2).save(folder / "profile.json")
    edgeyard.check(commits["b"], commits["a"]).save(folder / "check.json")
    store(folder / "odd.json", report, ms=200, bundle=ODD_NAME, **odd)
    worse = odd | {"name": ODD_NAME, "scores": {"mIoU": 0.7, "edge (px)": 3.5}, "emulated": True}
    store_scores(folder / "eval.json", report, {}, worse, data="synthetic scenes")
    return {path.stem: path for path in sorted(folder.glob("*.json"))}


def test_the_page_in_a_browser(files, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on the PATH")
    page = edgeyard.report(*files.values(), out=tmp_path / "report.html").read_text()
    (tmp_path / "frame.html").write_text(
        f'<iframe width="1200" srcdoc="{html.escape(page)}" onload="{html.escape(INSPECT)}">'
        "</iframe>",
        encoding="utf-8-sig",
    )
    command = [*chromium(tmp_path / "profile"), "--dump-dom", "frame.html"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", shown.stdout)[1]))

    trade_off = "mIoU against labels, on synthetic scenes"
    assert seen["charts"] == [
        "Latency of each frame",
        trade_off,
        "Rounds",
        "Power over time",
        "net",
    ]
    assert (seen["outside"], seen["foreign"], seen["scrolls"]) == ([], 0, False)
    dots = {tip.partition(":")[0]: place for tip, place in seen["dots"].items()}
    best, worst = dots["net"], dots[f"{ODD_NAME} (emulated score)"]
    assert best[0] > worst[0] and best[1] < worst[1]
    assert seen["commits"] == ["bbbbbbb", "ccccccc", "aaaaaaa"]
    assert seen["opened"] == ["head.fuse.conv", "head.fuse.relu"]
    assert "Regression: latency +18" in seen["text"]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("odd", "the result has no readings"),
        ("odd", "No accuracy against latency"),
        ("a", "No trend"),
        ("eval", "fp32, emulated"),
        ("eval", "<td>3.50</td>"),
        ("eval", "<td>70.00%</td>"),
        ("profile", "head.fuse.conv"),
        ("check", "(inference)"),
    ],
)
def test_one_file_makes_a_page_that_says_what_it_lacks(cli, files, tmp_path, name, shown):
    assert cli("report", files[name], "-o", tmp_path / "r.html").status == 0
    page = (tmp_path / "r.html").read_text()
    assert shown in page
    assert not re.search(r"\bnan\b|<img", page)


def test_results_of_one_name_are_told_apart_by_what_differs(files, tmp_path):
    fields = json.loads(files["a"].read_text())
    (first,) = fields["results"]
    fields["results"] = [first, first | {"threads": 4}]
    (tmp_path / "two.json").write_text(json.dumps(fields))
    page = edgeyard.report(tmp_path / "two.json", out=tmp_path / "r.html").read_text()
    assert all(text in page for text in ("net, 1 threads", "net, 4 threads", "No trend"))


def page_of(tmp_path, *files):
    return edgeyard.report(*files, out=tmp_path / "r.html").read_text()


def changed(source, path, change):
    fields = json.loads(source.read_text())
    change(fields)
    path.write_text(json.dumps(fields))
    return path


@pytest.mark.parametrize("other", [{"bundle_id": "2" * 16}, {"runtime": "another 1.0"}], ids=str)
def test_another_bundle_of_one_name_is_a_trend_only_at_another_commit(files, tmp_path, other):
    twin = changed(files["a"], tmp_path / "twin.json", lambda x: x["results"][0].update(other))
    page = page_of(tmp_path, files["a"], twin)
    assert f"net, {next(iter(other.values()))}" in page and "No trend" in page
    page = page_of(tmp_path, files["b"], twin)
    assert "net, " not in page and "No trend" not in page


def test_a_pass_does_not_hide_the_regression_of_another_bundle_of_its_name(files, tmp_path):
    def passing(fields):
        fields["candidate"]["bundle_id"] = "2" * 16
        fields.update(verdict="pass", latency="pass")

    page = page_of(tmp_path, files["check"], changed(files["check"], tmp_path / "c.json", passing))
    assert "Regression: " in page and "Pass: " in page


def test_each_bundle_of_one_name_keeps_its_profile(files, tmp_path):
    twin = changed(files["profile"], tmp_path / "p.json", lambda x: x.update(bundle_id="2" * 16))
    assert page_of(tmp_path, files["profile"], twin).count("<h3>net") == 2


@pytest.mark.parametrize(
    ("against", "first_score", "charts"), [("labels", 0.9, 1), ("labels", 0.8, 2), ("net", 0.9, 2)]
)
def test_scores_share_a_chart_only_if_the_data_is_known_to_be_the_same(
    files, tmp_path, against, first_score, charts
):
    def without_second(fields):
        fields.update(against=against, results=fields["results"][:1])
        fields["results"][0]["scores"]["mIoU"] = first_score

    one = changed(files["eval"], tmp_path / "one.json", without_second)
    two = changed(files["eval"], tmp_path / "two.json", lambda x: x.update(against=against))
    page = page_of(tmp_path, files["a"], files["odd"], one, two)
    assert len(set(re.findall('aria-label="(mIoU against.*?)"', page))) == charts
    assert f"net: {first_score:.2%}" in page and "net: 90.00%" in page


def test_the_table(cli, files, tmp_path):
    assert cli("report", *files.values(), "-o", tmp_path / "r.csv").status == 0
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    kinds = [row["kind"] for row in rows]
    assert kinds == ["bench"] * 4 + ["eval"] * 2 + ["check"] + ["profile"] * 7
    assert float(rows[0]["total_p50_ms"]) == pytest.approx(11.05, abs=0.02)
    assert (rows[0]["git_commit"], rows[0]["joules_per_frame"]) == ("b" * 40, "0.08")
    assert (rows[3]["bundle"], rows[3]["joules_per_frame"]) == (f"'{ODD_NAME}", "")
    assert (rows[5]["score_mIoU"], rows[5]["emulated"]) == ("0.7", "True")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "is not JSON"),
        ("[]", "another kind of file"),
        ('{"format": "edgeyard-profile", "format_version": 3}', "Upgrade"),
        ('{"format": "edgeyard-check", "format_version": 1}', "damaged at environment"),
    ],
)
def test_a_bad_file_leaves_the_old_page(cli, files, tmp_path, contents, message):
    bad, out = tmp_path / "bad.json", tmp_path / "r.html"
    bad.write_text(contents)
    out.write_text("old")
    done = cli("report", files["a"], bad, "-o", out)
    assert (done.status, message in done.err, out.read_text()) == (2, True, "old")


def test_a_result_is_never_written_over(cli, files):
    before = files["a"].read_bytes()
    assert cli("report", files["b"], "-o", files["a"]).status == 2
    assert files["a"].read_bytes() == before
