"""The facts about a stateful model that decide how GenAI should load it. They are the manifest's `details`."""

import msgspec

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.targets.openvino.head import head_is_found
from ggmlc.targets.openvino.paging import Unpaged

KERNELS_KEPT = 64


class Traits(msgspec.Struct, frozen=True):
    paged_attention: bool
    skips_prompt_logits: bool

    @classmethod
    def of_graph(cls, legal: Graph) -> Traits:
        kinds = set(map(type, legal.nodes))
        return cls(ops.Attention in kinds and Unpaged not in kinds, head_is_found(legal))

    def plugin_properties(self, device: str) -> dict[str, str]:
        """Without paging, the CPU plugin generates kernels for each new length of a text, and keeps 5,000 of them."""
        return {"CPU_RUNTIME_CACHE_CAPACITY": str(KERNELS_KEPT)} if device == "CPU" and not self.paged_attention else {}
