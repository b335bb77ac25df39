"""The output layer, as GenAI and the NPU pipeline see it.

Both look for its product at the end of the graph, and feed that product only the tokens whose logits they need.
"""

from dataclasses import replace

from ggmlc.ir import ops
from ggmlc.ir.graph import LOGITS, Graph


def hide_summed_head(graph: Graph) -> Graph:
    """A pass. They take any final sum for a bias, and would add all tokens' offsets or adapter terms to the last's."""
    logits = graph.outputs[LOGITS]
    if not isinstance(logits, ops.Add) or isinstance(logits.right, ops.Constant):
        return graph
    return replace(graph, outputs={**graph.outputs, LOGITS: ops.Reshape(logits, 2, (logits.width,))})


def head_is_found(graph: Graph) -> bool:
    """If not, every token of a prompt gets logits."""
    match graph.outputs[LOGITS]:
        case ops.Linear() | ops.Add(left=ops.Linear()) | ops.Multiply(left=ops.Tanh(x=ops.Divide(left=ops.Linear()))):
            return True
    return False
