"""The two states of a bundle: portable, with the ONNX graph as its payload, and compiled, with ATC's OM."""

from collections.abc import Iterable
from pathlib import Path

from onnx import ModelProto, ValueInfoProto

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.manifest import HostCache
from ggmlc.formats.onnx import element_of, external_tensors, located, read_model, require_standard, shape_of
from ggmlc.ir.program import MAIN
from ggmlc.targets.ascend.bundle import (
    COMPILED,
    LAYOUTS,
    OPEN,
    PORTABLE,
    Bundle,
    DynamicCache,
    RefData,
    Tensor,
    attributes_for,
)
from ggmlc.targets.ascend.writer import BundleWriter
from ggmlc.targets.base import Progress
from ggmlc.targets.onnx.storage import file_range
from ggmlc.targets.onnx.target import OnnxPlan

_GRAPH_NAME = "decoder"


def write_portable(plan: OnnxPlan, folder: Path, progress: Progress) -> dict[str, Checksum]:
    """The cache is the zero-valued ref data and the weights are the rest. The graph points at them where they lie."""
    model, planes = plan.models.by_name[MAIN], plan.models.planes
    writer = BundleWriter(_GRAPH_NAME, plan.models.size + model.ByteSize())
    caches = cache_tensors(plan.host_cache, plan.job.limits.context)
    weights = [Tensor(tensor.name, "float16", tuple(tensor.dims)) for tensor in external_tensors(model)]
    locations = {weight.name: writer.store(weight, planes[weight.name]) for weight in weights}
    outputs = _tensors(model.graph.output)
    bundle = Bundle(
        _GRAPH_NAME,
        _tensors(value for value in model.graph.input if value.name not in caches),
        outputs,
        attributes_for(PORTABLE, outputs),
        PORTABLE.payload,
        writer.store_payload(PORTABLE.payload, located(model, locations)),
        [RefData(tensor, locations.get(tensor.name)) for tensor in (*caches.values(), *weights)],
        None if plan.host_cache.length or not caches else DynamicCache(False, True, LAYOUTS[0]),
    )
    return writer.write(bundle, folder, progress)


def write_compiled(model: ModelProto, om: Path, folder: Path, progress: Progress) -> dict[str, Checksum]:
    """As on MindSpore Lite's ACL route: no ref data, and the cache as an ordinary input and output."""
    content, outputs = file_range(om, 0, om.stat().st_size), _tensors(model.graph.output)
    writer = BundleWriter(_GRAPH_NAME, content.size)
    payload = writer.store_payload(COMPILED.payload, content)
    attributes = attributes_for(COMPILED, outputs)
    bundle = Bundle(_GRAPH_NAME, _tensors(model.graph.input), outputs, attributes, COMPILED.payload, payload)
    return writer.write(bundle, folder, progress)


def portable_model(bundle: Bundle, folder: Path) -> ModelProto:
    """The payload as an ONNX model. Do not trust its own locations of weights: use those of the ref data."""
    file, offset, size = bundle.payload
    model = read_model(folder / file, offset, size)
    require_standard(model)
    return model


def cache_tensors(cache: HostCache, context: int) -> dict[str, Tensor]:
    return {
        entry.input: Tensor(entry.input, "float16", (1, entry.heads, context, entry.size)) for entry in cache.entries
    }


def _tensors(values: Iterable[ValueInfoProto]) -> list[Tensor]:
    def tensor(value: ValueInfoProto) -> Tensor:
        shape = tuple(OPEN if isinstance(length, str) else length for length in shape_of(value))
        return Tensor(value.name, element_of(value), shape)

    return list(map(tensor, values))
