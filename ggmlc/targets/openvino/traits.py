"""What decides how GenAI should load a stateful model. It is kept as the manifest's details."""

import msgspec

from ggmlc.artifact.manifest import MANIFEST, Artifact
from ggmlc.errors import DamagedArtifactError
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.targets.openvino.head import head_is_found


class Traits(msgspec.Struct, frozen=True):
    paged_attention: bool
    skips_prompt_logits: bool

    @classmethod
    def of_graph(cls, legal: Graph) -> "Traits":
        return cls(any(isinstance(node, ops.Attention) for node in legal.nodes), head_is_found(legal))

    @classmethod
    def recorded(cls, artifact: Artifact) -> "Traits | None":
        """None for an artefact of ggmlc 0.1."""
        try:
            return msgspec.convert(artifact.manifest.details or None, Traits | None)
        except msgspec.ValidationError:
            raise DamagedArtifactError(f"{MANIFEST} has damaged details.") from None
