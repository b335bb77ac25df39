"""A Circle file: a small flatbuffer of graphs, followed by the buffers that it points to.

onert ignores the schema's fields for data outside the flatbuffer. But a flatbuffer's references are plain forward
offsets, so its byte vectors can lie past the part that is built in memory, and be streamed there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers

from ggmlc import __version__
from ggmlc.artifact.datafile import DataFile
from ggmlc.formats.circle.schema import IDENTIFIER, Operator, circle, table
from ggmlc.weights.form import Part
from ggmlc.weights.weight import Weight

FILE_LIMIT = 1 << 31  # onert keeps a file's size in an int
_ALIGNMENT = 16  # that the schema asks of a buffer
_LENGTH_SIZE = 4  # a vector starts with its length


@dataclass(frozen=True)
class _Buffer:
    """Packs in place of the schema's Buffer."""

    start: int  # of its vector, from the end of the flatbuffer

    def Pack(self, builder: Any) -> Any:
        circle.Buffer.Start(builder)
        circle.Buffer.AddData(builder, -self.start)  # a builder counts backwards from its end
        return circle.Buffer.End(builder)


class Container:
    """What the subgraphs of one file share."""

    def __init__(self, as_stored: Callable[[Weight], Weight], signatures: int) -> None:
        """`as_stored` gives a view of a weight whose codes are the bytes of its buffer."""
        self._as_stored, self._signatures = as_stored, signatures
        self._branches: list[Any] = []
        self._buffers: dict[Weight | bytes, int] = {}
        self._operators: dict[int, int] = {}

    def buffer(self, content: Weight | bytes) -> int:
        """Buffer 0 is empty, and stands for a value that is computed."""
        return self._buffers.setdefault(content, len(self._buffers) + 1)

    def operator(self, name: str) -> int:
        return self._operators.setdefault(getattr(Operator, name), len(self._operators))

    def branch(self, subgraph: Any) -> int:
        """The index of a subgraph that only operators call."""
        self._branches.append(subgraph)
        return self._signatures + len(self._branches) - 1

    def lay_out(self, subgraphs: Sequence[Any]) -> DataFile:
        """Each of these subgraphs gets a signature."""
        contents = [
            each if isinstance(each, bytes) else self._as_stored(each).plane(Part.CODES) for each in self._buffers
        ]
        sizes = [len(content) if isinstance(content, bytes) else content.size for content in contents]
        buffers, end = [table("Buffer")], 0
        for size in sizes:
            buffers.append(_Buffer(end + _ALIGNMENT - _LENGTH_SIZE))
            end += _ALIGNMENT + size + -size % _ALIGNMENT
        file = DataFile(_ALIGNMENT)
        file.place_bytes(self._flatbuffer(subgraphs, buffers))
        for content, size in zip(contents, sizes, strict=True):
            file.place_bytes(size.to_bytes(_LENGTH_SIZE, "little").rjust(_ALIGNMENT, b"\0"))
            if isinstance(content, bytes):
                file.place_bytes(content)
            else:
                file.place(content)
        assert file.size < FILE_LIMIT, "a Circle file is too large to load"
        return file

    def _flatbuffer(self, subgraphs: Sequence[Any], buffers: Sequence[Any]) -> bytes:
        one_byte_limit = Operator.PLACEHOLDER_FOR_GREATER_OP_CODES
        model = table(
            "Model",
            description=f"ggmlc {__version__}",
            operatorCodes=[
                table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, one_byte_limit))
                for code in self._operators
            ],
            subgraphs=[*subgraphs, *self._branches],
            signatureDefs=[_signature(index, subgraph) for index, subgraph in enumerate(subgraphs)],
            buffers=buffers,
        )
        builder = flatbuffers.Builder()
        builder.Prep(_ALIGNMENT, 0)  # so that no padding comes between its end and the buffers
        builder.Finish(model.Pack(builder), IDENTIFIER)
        return bytes(builder.Output())


def _signature(index: int, subgraph: Any) -> Any:
    def named(tensors: Sequence[int]) -> list[Any]:
        return [table("TensorMap", name=subgraph.tensors[tensor].name, tensorIndex=tensor) for tensor in tensors]

    return table(
        "SignatureDef",
        signatureKey=subgraph.name,
        subgraphIndex=index,
        inputs=named(subgraph.inputs),
        outputs=named(subgraph.outputs),
    )
