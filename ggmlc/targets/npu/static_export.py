"""Static prefill and decode graphs as OpenVINO IR, in the forms that Intel's NPU compiler takes."""

from functools import partial

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.passes import decompose, run_passes
from ggmlc.passes.static import PREFILL, static_graphs
from ggmlc.passes.weights import split_offsets
from ggmlc.targets.base import Plan, Written, interface_of
from ggmlc.targets.host_cache import describe_host_cache
from ggmlc.targets.npu.lowerings import TABLE
from ggmlc.targets.npu.passes import run_all_experts
from ggmlc.targets.npu.weights import look_up_bytes
from ggmlc.targets.openvino.writer import Networks


def plan_static(graph: Graph, context: int, chunk: int) -> Plan:
    prepared = run_passes(graph, split_offsets, partial(look_up_bytes, host_gathers=False), run_all_experts)
    graphs = {
        name: run_passes(static, _spell_out_square_attention, TABLE.legalize)
        for name, static in static_graphs(prepared, context, chunk).items()
    }
    networks = Networks.build(graphs, stateful=False, table=TABLE)
    return Plan(
        networks.data.size,
        interface_of(graphs[PREFILL]),
        lambda folder, progress: Written(networks.write(folder, progress)),
        describe_host_cache(graph, graphs[PREFILL], context),
    )


def _spell_out_square_attention(graph: Graph) -> Graph:
    """The CPU plugin's static kernel for grouped heads is wrong when there are as many tokens as heads."""

    def rule(node: Op) -> Op:
        if isinstance(node, ops.Attention) and node.group > 1 and node.size(1) == node.size(2) and not node.sinks:
            return decompose.attention(node)
        return node

    return graph.rewritten(rule)
