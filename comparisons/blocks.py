"""WaSR-101's decoder by block, as in Table 2 of the eWaSR paper.

Usage: python -m comparisons.blocks
"""

import tempfile
from pathlib import Path

import edgeyard
from comparisons import common
from tests.support import with_recipe_weights


def main():
    model = with_recipe_weights(edgeyard.create_model("wasr_resnet101_imu"))
    with tempfile.TemporaryDirectory() as folder:
        profile = edgeyard.profile(edgeyard.export(model, out=Path(folder, "wasr")))
    blocks = profile.blocks(1, within="decoder")
    decoder = sum(block.ms for block in blocks)
    print(f"{profile.method}. The decoder takes {decoder:.0f} of {profile.total.ms:.0f} ms.")
    common.header("Block", "Parameters, M", "MACs, G", "ms", "Share", "Slowest layer, ms")
    for block in sorted(blocks, key=lambda block: -block.ms):
        sizes = f"{block.parameters / 1e6:.2f}", f"{block.macs / 1e9:.2f}"
        times = f"{block.ms:.1f}", f"{block.ms / decoder:.1%}", f"{block.slowest_ms:.1f}"
        common.row(f"`{block.name}`", *sizes, *times)


if __name__ == "__main__":
    main()
