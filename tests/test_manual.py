"""The README's commands, on a small eWaSR, and the manual's links."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import edgeyard
from edgeyard.data.scenes import Scene
from edgeyard.models.builtins import BUILTINS
from edgeyard.tasks.settings import adjusted
from tests.support import with_recipe_weights

ROOT = Path(__file__).parents[1]
SMALL = {"backbone": "timm/test_resnet", "mixer": "C", "enricher": ""}
# Either of two tiny models may be the faster, so only a wide margin makes a pass certain.
BRIEFLY = {"bench": ["--runs", "3"], "check": ["--margin", "1000%"]}


def test_the_readmes_commands(cli, tmp_path, monkeypatch):
    name, readme = "ewasr_resnet18_imu", (ROOT / "README.md").read_text()
    task = adjusted(BUILTINS[name].task, {"size": (64, 96)})
    monkeypatch.setitem(BUILTINS, name, replace(BUILTINS[name], task=task, defaults=SMALL))
    monkeypatch.chdir(tmp_path)
    torch.save(with_recipe_weights(edgeyard.create_model(name)).state_dict(), "weights.pth")
    for number in range(48):
        scene = Scene(np.random.RandomState(number), 64, 96)
        for part, pixels in (
            ("images", scene.image),
            ("imus", scene.horizon),
        ):
            Path("frames", part).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"frames/{part}/{number}.png")
    commands = [shlex.split(line) for line in re.findall(r"^edgeyard (.+)$", readme, re.MULTILINE)]
    assert len(commands) >= 9
    for command in commands:
        outcome = cli(*command, *BRIEFLY.get(command[0], []))
        assert outcome.status == 0, outcome.err
        assert outcome.out and "Error" not in outcome.err
    names = {"frame": scene.image, "horizon": scene.horizon}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    assert np.array_equal(names["mask"], Image.open("masks/masks/47.png"))
    assert "ewasr-fast" in Path("report.html").read_text()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)$", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, link
