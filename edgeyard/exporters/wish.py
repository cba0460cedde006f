"""What the user asked of the precision, checked before any work."""

from dataclasses import dataclass
from pathlib import Path

from edgeyard.data.options import DataOptions
from edgeyard.errors import InputError, PrerequisiteError, format_list
from edgeyard.runtimes.target import Target
from edgeyard.verification.budget import Budget


@dataclass(frozen=True)
class Wish:
    target: Target
    precision: str
    data: Path | None
    eval_data: Path | None
    extras: DataOptions
    budget: Budget
    tolerance: float | None
    float_share: float
    may_resize_quickly: bool

    def __post_init__(self) -> None:
        offered = (*self.target.precisions, "auto")
        if self.precision not in offered:
            raise InputError(
                f"The {self.target.name} target takes {format_list(offered, 9)}, not "
                f"{self.precision}."
            )
        if not self.data and (self.eval_data or self.budget not in (Budget(), Budget(lifted=True))):
            raise InputError("A budget is measured on your frames. Give them to --data.")
        if self.data and self.eval_data and self.data.resolve() == self.eval_data.resolve():
            raise InputError("--eval-data must hold other frames than --data. Or leave it out.")
        if self.float_share and self.precision not in ("int8", "auto"):
            raise InputError("--float-share is for INT8. Leave it out.")
        if self.target.why_unavailable(self.precision):
            raise PrerequisiteError("This CPU has no bf16 to verify it on. Use fp32 or int8.")
