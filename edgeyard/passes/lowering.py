"""The lowerings, in order: each may leave operators for the later ones."""

from edgeyard.passes.constants import fold_constants
from edgeyard.passes.contract import Journal
from edgeyard.passes.linear_regions import linear_regions
from edgeyard.passes.lower_conv_rank import lower_conv_rank
from edgeyard.passes.lower_deform_conv import lower_deform_conv
from edgeyard.passes.lower_einsum import lower_einsum
from edgeyard.passes.lower_elementwise import lower_elementwise
from edgeyard.passes.lower_grid_sample import lower_grid_sample
from edgeyard.passes.lower_norms import lower_norms
from edgeyard.passes.lower_opset import lower_opset
from edgeyard.passes.lower_resize import lower_resize
from edgeyard.passes.narrow_rows import narrow_rows
from edgeyard.passes.plain_forms import plain_forms
from edgeyard.targets import Target

LOWERINGS = (
    lower_conv_rank,
    lower_deform_conv,
    lower_grid_sample,
    lower_einsum,
    lower_resize,
    lower_norms,
)


def apply_lowerings(journal: Journal, target: Target) -> None:
    if sum(journal.apply(lowering(target)) for lowering in LOWERINGS):
        # What was written out may start or end with a scale that a convolution can take in.
        for step in (fold_constants, plain_forms, linear_regions):
            journal.apply(step)
    # Not folded afterwards: compilers fuse these by their shape.
    journal.apply(lower_elementwise(target))
    journal.apply(narrow_rows(target))
    journal.apply(lower_opset(target))
