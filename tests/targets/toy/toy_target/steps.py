from edgeyard.bundle import GRAPH
from edgeyard.runtimes.backend import Backend, Kernel
from edgeyard.runtimes.onnx_runtime import Session
from edgeyard.runtimes.target import Compiled
from toy_target import ToyRunOptions


def compile_bundle(job):
    effort = job.target.options.effort
    (job.bundle.path / "model.toy").write_text(f"effort {effort}")
    return Compiled(facts={"effort": effort})


class ToyBackend(Backend):
    def __init__(self, bundle, settings):
        self.description = f"toy unit {ToyRunOptions.parse(**settings.options).unit}"
        self._layers, self._device = bundle.manifest.layers, Session(bundle.file(GRAPH))

    def infer(self, feeds):
        return self._device.infer(feeds)

    def layer_times(self, feeds, runs):
        return {Kernel(layer.name): 0.25 for layer in self._layers}
