"""The trained models at the devices' precisions, emulated, under the default budget."""

import sys
import tempfile

import edgeyard
from comparisons import trained
from comparisons.common import header, row
from edgeyard.verification.budget import describe_drop

if __name__ == "__main__":
    header("Model", "Target", "Layers kept", "MACs reduced", "Cost", "Lost", "Compiled")
    for name in sys.argv[1:] or ("ewasr_resnet18_imu", "nanomvg_s"):
        for target, precision in (("tensorrt", "int8"), ("oak", "fp16")):
            with tempfile.TemporaryDirectory() as out:
                manifest = edgeyard.export(
                    trained.checkpoint(name),
                    out=out,
                    target=target,
                    precision=precision,
                    size=trained.PAPERS_SIZES[name],
                    data="synthetic",
                ).manifest
            last = manifest.attempts[-1]
            cost = ", ".join(describe_drop(*drop) for drop in last.accuracy.drops.items())
            lost = f"{last.accuracy.objects_lost} of {last.accuracy.objects}"
            share, built = f"{last.reduced_share:.0%}", manifest.verification.compiled[0]
            row(name, f"{target}, {precision}", last.kept, share, cost, lost, built)
