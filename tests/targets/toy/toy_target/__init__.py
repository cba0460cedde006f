from edgeyard.options import Options, option
from edgeyard.runtimes.target import Target, deferred


class ToyExportOptions(Options):
    effort: int = option("toy: how hard the compiler tries.", "N", 1, ge=1)


class ToyRunOptions(Options):
    unit: int = option("toy: the unit to run on.", "N", 0, ge=0)


class Toy(Target):
    compile = deferred("toy_target.steps:compile_bundle")
    open_backend = deferred("toy_target.steps:ToyBackend")

    def doctor_checks(self):
        return {"run on toy": lambda: "4 units"}


TARGET = Toy(
    "toy",
    opset=17,
    precisions=("fp32",),
    on_host=True,
    has_profiler=True,
    export_options=ToyExportOptions,
    run_options=ToyRunOptions,
)
