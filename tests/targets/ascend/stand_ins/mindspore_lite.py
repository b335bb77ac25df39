"""Stands in for MindSpore Lite on an Ascend device, with its checks. It runs the "OM" of the stand-in for ATC."""

import json
from pathlib import Path
from types import SimpleNamespace

from ggmlc.targets.ascend.reader import read_bundle
from ggmlc.targets.onnx.library import ort

ModelType = SimpleNamespace(MINDIR=0)
Context = SimpleNamespace


class Model:
    def build_from_file(self, model_path, model_type, context):
        assert (type(model_path), model_type, context.target) == (str, ModelType.MINDIR, ["ascend"])
        bundle = read_bundle(Path(model_path))
        assert bundle.attributes["uniq_name"] == "CustomAscend"
        file, offset, size = bundle.payload
        om = Path(model_path).parent.joinpath(file).read_bytes()[offset : offset + size]
        gears, _, model = om[256:].partition(b"\n")
        self.gears, self.session = json.loads(gears), ort.InferenceSession(model)

    def get_inputs(self):
        return self.session.get_inputs()

    def resize(self, inputs, dims):
        assert len(inputs) == len(dims)
        if dims not in self.gears or sum(map(len, dims)) > 128:
            raise RuntimeError("resize failed!")
        self.dims = dims

    def predict(self, inputs):
        assert [list(x.shape) for x in inputs] == self.dims
        assert all(x.flags.c_contiguous for x in inputs)
        outputs = self.session.run(None, {port.name: x for port, x in zip(self.get_inputs(), inputs, strict=True)})
        return [SimpleNamespace(get_data_to_numpy=output.copy) for output in outputs]
