"""Prints a program as text, or as Graphviz DOT."""

from collections import Counter

from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.ir.ops import Input
from ggmlc.ir.program import Program
from ggmlc.weights.weight import Weight

_LONGEST_TUPLE = 6


def node_names(graph: Graph) -> dict[Op, str]:
    """How the text form and error messages refer to each node.

    `%layer3.linear1` is the second Linear of layer 3, and `%layer3` is that layer's output.
    """
    names, counts = dict[Op, str](), Counter[str]()
    layers = {node: f"%layer{index}" for index, node in enumerate(graph.layers)}
    for node, layer in graph.layer_of.items():
        if isinstance(node, Input):
            names[node] = f"%{node.name}"
            continue
        scope = f"layer{layer}." if layer < len(graph.layers) else "final." if graph.layers else ""
        stem = f"%{scope}{node.kind_name.lower()}"
        names[node] = layers.get(node, f"{stem}{counts[stem]}")
        counts[stem] += 1
    return names


def program_text(program: Program) -> str:
    graphs = (f"graph {name}\n{to_text(graph)}" for name, graph in {**program.graphs, **program.towers}.items())
    return f"task {program.task}\n" + "\n".join(graphs)


def to_text(graph: Graph) -> str:
    names = node_names(graph)
    lines = [f"input {names[node]}: {node.type}" for node in graph.inputs.values()]
    for node in graph.nodes:
        if not isinstance(node, Input):
            arguments = ", ".join([*(names[operand] for operand in node.operands.values()), *_attributes(node)])
            lines.append(f"{names[node]}: {node.type} = {node.kind_name}({arguments})")
    lines += [f"output {name} = {names[node]}" for name, node in graph.outputs.items()]
    return "\n".join(lines) + "\n"


def program_dot(program: Program) -> str:
    return "".join(to_dot(graph, name) for name, graph in {**program.graphs, **program.towers}.items())


def to_dot(graph: Graph, title: str) -> str:
    ids = {node: f"n{index}" for index, node in enumerate(graph.nodes)}
    lines = [f"digraph {title} {{", '  node [shape=box, fontname="monospace"];']
    for node, name in node_names(graph).items():
        details = [] if isinstance(node, Input) else [node.kind_name, *_attributes(node)]
        lines.append(f"  {ids[node]} [label={_label(name, *details, str(node.type))}];")
        lines += [f"  {ids[operand]} -> {ids[node]};" for operand in node.operands.values()]
    for index, (name, node) in enumerate(graph.outputs.items()):
        lines += [f"  out{index} [label={_label(name)}, shape=ellipse];", f"  {ids[node]} -> out{index};"]
    return "\n".join([*lines, "}"]) + "\n"


def _attributes(node: Op) -> list[str]:
    return [f"{name}={_attribute(value)}" for name, value in node.attributes.items() if value is not None]


def _attribute(value: object) -> str:
    match value:
        case Weight():
            return f"{value.name!r} {value.form}[{value.rows}, {value.columns}]"
        case float():
            return f"{value:.6g}"
        case tuple() if len(value) > _LONGEST_TUPLE:
            return f"[{_attribute(value[0])}, ..., {_attribute(value[-1])}]"
        case tuple():
            return f"[{', '.join(map(_attribute, value))}]"
    return str(value)


def _label(*lines: str) -> str:
    return '"' + "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in lines) + '"'
