"""Turns legal graphs into OpenVINO networks over one weights file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.datafile import DataFile
from ggmlc.artifact.manifest import Interface, Port
from ggmlc.formats import openvino_ir as network
from ggmlc.ir import ops
from ggmlc.ir.graph import IDS, LOGITS, POSITIONS, PRESENT, Graph
from ggmlc.ir.types import BATCH, PAST, Kind, TensorType, bind
from ggmlc.targets.base import Progress, interface_of
from ggmlc.targets.openvino.builder import Builder, dimensions
from ggmlc.targets.openvino.lowerings import TABLE
from ggmlc.targets.table import OpTable

MODEL = "model"
WEIGHTS_FILE = "openvino_model.bin"
BEAMS = "beam_idx"

# By default the plugins round cached keys to 8 bits, with a scale shared by neighbouring tokens. GenAI shares cached
# blocks between requests, so one request's tokens would then change another's answer.
CACHE_PRECISION = {"KV_CACHE_PRECISION": "f16"}


def xml_name(graph_name: str) -> str:
    return f"openvino_{graph_name}.xml"


@dataclass(frozen=True)
class Networks:
    builders: Mapping[str, Builder]
    data: DataFile

    @classmethod
    def build(
        cls,
        graphs: Mapping[str, Graph],
        stateful: bool,
        table: OpTable[Builder, network.Port] = TABLE,
        adjust_inputs: Callable[[Builder, Graph], None] = lambda net, graph: None,
    ) -> "Networks":
        data = DataFile()
        builders = {name: Builder(name, data) for name in graphs}
        for net, graph in zip(builders.values(), graphs.values(), strict=True):
            if stateful:
                net.runtime_info["runtime_options"] = CACHE_PRECISION
                _read_state(net, graph)
            adjust_inputs(net, graph)
            _lower(net, graph, stateful, table)
        return cls(builders, data)

    def write(self, folder: Path, progress: Progress) -> dict[str, Checksum]:
        for name, builder in self.builders.items():
            (folder / xml_name(name)).write_bytes(builder.xml())
        progress.stage("Writing weights", self.data.size)
        return {WEIGHTS_FILE: self.data.write(folder / WEIGHTS_FILE, progress.advance)}


def stateful_interface(graph: Graph) -> Interface:
    inputs = [Port(name, str(type)) for name, type in _token_inputs(graph).items()]
    return Interface(
        [*inputs, Port(BEAMS, str(TensorType((BATCH,), Kind.INT)))],
        [port for port in interface_of(graph).outputs if port.name == LOGITS],
        [Port(past + following, str(graph.inputs[past].type)) for past, following in graph.carried.items()],
    )


def _token_inputs(graph: Graph) -> dict[str, TensorType]:
    """The pipelines feed positions whether or not a model uses them."""
    return {IDS: graph.inputs[IDS].type, PRESENT: graph.inputs[PRESENT].type, POSITIONS: graph.inputs[IDS].type}


def _lower(net: Builder, graph: Graph, stateful: bool, table: OpTable[Builder, network.Port]) -> None:
    for node in (*graph.inputs.values(), *graph.nodes):
        if node not in net.ports:
            net.ports[node] = table.lower(net, node)
    for index, node in enumerate(graph.layers):
        net.named(net[node], f"layer.{index}")
    variables = {following: past + following for past, following in graph.carried.items()} if stateful else {}
    for name, node in graph.outputs.items():
        if name in variables:
            net.op("Assign", 6, net[node], variable_id=variables[name])
        else:
            net.result(name, net[node])


def _read_state(net: Builder, graph: Graph) -> None:
    """Stand a variable in for each input of state. GenAI and the NPU pipeline find them by this form and these ids."""
    for name, type in _token_inputs(graph).items():
        net.ports[graph.inputs.get(name) or ops.Input(name, type)] = net.parameter(name, "i64", dimensions(type.shape))
    beams = net.parameter(BEAMS, "i32", [None])
    batch = net.length(net[graph.inputs[IDS]], [0])
    for name, following in graph.carried.items():
        past = graph.inputs[name]
        empty = [net.ints([length]) for length in bind(past.shape[1:], {PAST: 0}) if isinstance(length, int)]
        variable = net.op(
            "ReadValue",
            6,
            net.op("Broadcast", 3, net.floats(0), net.concat(0, batch, *empty), mode="numpy"),
            variable_id=name + following,
            variable_type="f32",
            variable_shape=network.shape_text(dimensions(past.shape)),
        )
        net.ports[past] = net.gather(variable, beams)
