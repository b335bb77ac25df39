"""Lowers a program to OpenVINO networks that share one weights file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.datafile import DataFile
from ggmlc.artifact.manifest import Interface, Port
from ggmlc.formats import openvino_ir as network
from ggmlc.ir import ops
from ggmlc.ir.graph import IDS, POSITIONS, PRESENT, Graph
from ggmlc.ir.program import Program
from ggmlc.ir.state import State
from ggmlc.ir.types import BATCH, PAST, Kind, TensorType, bind
from ggmlc.targets.base import Progress, interface_of
from ggmlc.targets.openvino.builder import Builder, dimensions
from ggmlc.targets.table import OpTable

WEIGHTS_FILE = "openvino_model.bin"
BEAMS = "beam_idx"

# By default the plugins round cached keys to 8 bits, with a scale shared by neighbouring tokens. GenAI shares cached
# blocks between requests, so one request's tokens would then change another's answer.
CACHE_PRECISION = {"KV_CACHE_PRECISION": "f16"}
# By default the CPU plugin rounds activations to 8 bits before it multiplies them by codes. Embeddings show that.
FLOAT_ACTIVATIONS = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}


def xml_name(graph_name: str) -> str:
    return f"openvino_{graph_name}.xml"


@dataclass(frozen=True)
class Networks:
    builders: Mapping[str, Builder]
    data: DataFile

    @classmethod
    def build(cls, program: Program, table: OpTable[Builder], *, stateful: bool) -> "Networks":
        """A stateful network keeps its state in variables. Otherwise the state is inputs and outputs."""
        data = DataFile()
        builders = {name: Builder(name, data) for name in program.graphs}
        for name, graph in program.graphs.items():
            _lower(builders[name], graph, table, stateful and bool(graph.states))
        return cls(builders, data)

    def write(self, folder: Path, progress: Progress) -> dict[str, Checksum]:
        for name, builder in self.builders.items():
            (folder / xml_name(name)).write_bytes(builder.xml())
        progress.stage("Writing weights", self.data.size)
        return {WEIGHTS_FILE: self.data.write(folder / WEIGHTS_FILE, progress.advance)}


def stateful_interface(graph: Graph) -> Interface:
    if not graph.states:
        return interface_of(graph)
    inputs = {**_token_inputs(graph), BEAMS: TensorType((BATCH,), Kind.INT)}
    return Interface(
        [Port(name, str(type)) for name, type in inputs.items()],
        [Port(name, str(node.type)) for name, node in graph.results.items()],
        [Port(_variable(state), str(graph.inputs[state.input].type)) for state in graph.states],
    )


def _variable(state: State) -> str:
    return state.input + state.output


def _token_inputs(graph: Graph) -> dict[str, TensorType]:
    """The pipelines feed positions whether or not a model uses them."""
    return {IDS: graph.inputs[IDS].type, PRESENT: graph.inputs[PRESENT].type, POSITIONS: graph.inputs[IDS].type}


def _lower(net: Builder, graph: Graph, table: OpTable[Builder], stateful: bool) -> None:
    if stateful:
        net.runtime_info["runtime_options"] = CACHE_PRECISION
        _read_state(net, graph)
    elif not graph.states:
        net.runtime_info["runtime_options"] = FLOAT_ACTIVATIONS
    table.lower(net, graph)
    for index, node in enumerate(graph.layers):
        net.named(net[node], f"layer.{index}")
    for name, node in (graph.results if stateful else graph.outputs).items():
        net.result(name, net[node])
    for state in graph.states if stateful else ():
        net.op("Assign", 6, net[state.value], variable_id=_variable(state))


def _read_state(net: Builder, graph: Graph) -> None:
    """Read each state from a variable. GenAI and NPUW recognise the variables by this form and these names."""
    for name, type in _token_inputs(graph).items():
        net.values[graph.inputs.get(name) or ops.Input(name, type)] = net.parameter(name, "i64", dimensions(type.shape))
    beams = net.parameter(BEAMS, "i32", [None])
    batch = net.length(net[graph.inputs[IDS]], [0])
    for state in graph.states:
        past = graph.inputs[state.input]
        empty = [net.ints([length]) for length in bind(past.shape[1:], {PAST: 0}) if isinstance(length, int)]
        variable = net.op(
            "ReadValue",
            6,
            net.op("Broadcast", 3, net.floats(0), net.concat(0, batch, *empty), mode="numpy"),
            variable_id=_variable(state),
            variable_type="f32",
            variable_shape=network.shape_text(dimensions(past.shape)),
        )
        net.values[past] = net.gather(variable, beams)
