"""What a bundle holds: a MindIR graph whose one computing node, Custom, carries the model as its last input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ggmlc.formats.mindir.schema import ELEMENTS, Value
from ggmlc.formats.onnx import Location

WHOLE_FILE, SPLIT_FILE, DATA_FILE = "model.mindir", "model_graph.mindir", "model_variables/data_0"
CUSTOM = "Custom"
OUTPUTS_SHAPE, REF_DATA, ZERO_REF_DATA = "outputs_shape", "ref_datas", "zero_val_ref_datas"
DYNAMIC_CACHE = "dynamic_kv_cache"
LAYOUTS = ("BNSD", "BSH")  # [batch, heads, sequence, head size] and [batch, sequence, hidden]
OPEN = -1  # a length that is known only when the model runs


class State(NamedTuple):
    """Portable or compiled: the name of the payload, and the attributes that tell a runtime what it is."""

    payload: str
    type: str
    func_type: str
    uniq_name: str


COMPILED = State("ACL_om_data", "ACL", "acl_build", "CustomAscend")
PORTABLE = State("ONNX_graph_data", "ONNX", "ggmlc_portable", "CustomOnnx")


class Tensor(NamedTuple):
    name: str
    element: str  # a key of ELEMENTS
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ELEMENTS[self.element].size

    def __str__(self) -> str:
        return f"{self.name}: {self.element}{list(self.shape)}"


class RefData(NamedTuple):
    tensor: Tensor
    location: Location | None  # None if it is all zero


class DynamicCache(NamedTuple):
    batch_size_dyn: bool
    seq_length_dyn: bool
    kv_cache_layout: str


@dataclass(frozen=True)
class Bundle:
    name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    attributes: Mapping[str, Value]  # of the Custom node, except those that describe the ref data and the cache
    payload_name: str
    payload: Location
    ref_data: Sequence[RefData] = ()
    dynamic_cache: DynamicCache | None = None

    def is_in(self, state: State) -> bool:
        return (self.attributes.get("type"), self.attributes.get("uniq_name")) == (state.type, state.uniq_name)

    @property
    def stored(self) -> dict[str, Location]:
        """The ref data that are not all zero."""
        return {tensor.name: location for tensor, location in self.ref_data if location}


def attributes_for(state: State, outputs: Sequence[Tensor]) -> dict[str, Value]:
    shapes = "".join(f"{number}," for output in outputs for number in (len(output.shape), *output.shape))
    return {"type": state.type, "func_type": state.func_type, "uniq_name": state.uniq_name, OUTPUTS_SHAPE: shapes}
