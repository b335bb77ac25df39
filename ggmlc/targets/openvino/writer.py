"""Lowers a program to OpenVINO networks and their weights."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.datafile import DataFile
from ggmlc.artifact.manifest import Interface, Port
from ggmlc.formats import openvino_ir as network
from ggmlc.ir.graph import IDS, POSITIONS, PRESENT, Graph
from ggmlc.ir.program import MAIN, Program
from ggmlc.ir.state import State
from ggmlc.ir.types import BATCH, PAST, TOKENS, Kind, TensorType, bind
from ggmlc.ir.vision import LANGUAGE, VECTORS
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


def weights_name(graph_name: str, files: Collection[str]) -> str:
    """The graphs of an artefact share one file of weights, unless they read pictures."""
    return WEIGHTS_FILE if WEIGHTS_FILE in files else f"openvino_{graph_name}.bin"


def language_name(files: Collection[str]) -> str:
    """The name of the graph that has the state."""
    return LANGUAGE if xml_name(LANGUAGE) in files else MAIN


@dataclass(frozen=True)
class Networks:
    builders: Mapping[str, Builder]
    data: Mapping[str, DataFile]  # by file name

    @classmethod
    def build(cls, program: Program, table: OpTable[Builder], *, stateful: bool) -> Networks:
        """A stateful network keeps its state in variables. Otherwise the state is inputs and outputs."""
        data, builders = defaultdict[str, DataFile](DataFile), {}
        for name, graph in program.graphs.items():
            builders[name] = Builder(name, data[weights_name(name, [] if program.vision else [WEIGHTS_FILE])])
            _lower(builders[name], graph, table, stateful and bool(graph.states))
        return cls(builders, data)

    @property
    def size(self) -> int:
        return sum(data.size for data in self.data.values())

    def write(self, folder: Path, progress: Progress) -> dict[str, Checksum]:
        for name, builder in self.builders.items():
            (folder / xml_name(name)).write_bytes(builder.xml())
        progress.stage("Writing weights", self.size)
        return {name: data.write(folder / name, progress.advance) for name, data in self.data.items()}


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
    states = {state.input for state in graph.states}
    used = {name: node.type for name, node in graph.inputs.items() if name not in states}
    first = IDS if IDS in used else VECTORS
    return {first: used[first], PRESENT: used[PRESENT], POSITIONS: TensorType((BATCH, TOKENS), Kind.INT), **used}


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
    ports = [
        net.parameter(name, "i64" if type.kind is Kind.INT else "f32", dimensions(type.shape))
        for name, type in _token_inputs(graph).items()
    ]
    named = zip(_token_inputs(graph), ports, strict=True)
    net.values |= {graph.inputs[name]: port for name, port in named if name in graph.inputs}
    beams, batch = net.parameter(BEAMS, "i32", [None]), net.length(ports[0], [0])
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
