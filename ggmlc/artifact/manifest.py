"""ggmlc.json, the manifest that says what an artefact is."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.options import Options
from ggmlc.ir.vision import Vision
from ggmlc.support.errors import DamagedArtifactError, GgmlcError, quoted

MANIFEST = "ggmlc.json"
SERVER_GRAPH = "graph.pbtxt"  # the settings of OpenVINO Model Server, which are the user's to change
FORMAT = 2

Size = Annotated[int, Meta(ge=1, le=1 << 24)]
Token = Annotated[int, Meta(ge=0, le=1 << 24)]
# Plain names only, so that a manifest cannot point outside its folder.
_FILE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class Source(Struct, frozen=True):
    name: str
    path: str  # from the artefact's folder; from the user's home folder if it starts with ~/
    size: int
    identity: str


class Model(Struct, frozen=True):
    name: str
    architecture: str
    parameters: int
    vocabulary: Size
    layers: Size
    trained_context: Size


class Limits(Struct, frozen=True):
    context: Size  # the tokens of a prompt and its answer together
    prompt: Size
    prefill_chunk: Size | None = None


class Weights(Struct, frozen=True):
    exact: bool
    summary: str
    relative_error: float = 0.0  # root mean square, over the weights that were changed
    calibration: str | None = None  # the text that they were fitted to
    kl: float | None = None  # from the file, on a text that calibration did not see
    pooled_error: float | None = None  # in its place, for a model that embeds or ranks: a relative error


class Port(Struct, frozen=True):
    name: str
    type: str


class Interface(Struct, frozen=True):
    inputs: list[Port]
    outputs: Annotated[list[Port], Meta(min_length=1)]  # the model's result, then any states
    state: list[Port]


class CacheEntry(Struct, frozen=True, omit_defaults=True):
    """An input of keys or values, [1, heads, length, size], and the output that has its new rows."""

    input: str
    output: str
    heads: Size
    size: Size
    parts: dict[str, Size] = {}  # where it stacks several layers' caches: the name and the heads of each


class RecurrentEntry(Struct, frozen=True):
    """An input of recurrent state, and the output that replaces it."""

    input: str
    output: str
    shape: Annotated[list[Size], Meta(max_length=3)]  # without the batch axis


class HostCache(Struct, frozen=True):
    """How to feed a static graph, whose masks the host computes and whose state it keeps."""

    length: Size | None  # None where the graph takes a cache of any length
    entries: list[CacheEntry]
    masks: dict[str, Size | None]  # the window of each mask input
    takes_positions: bool
    recurrent: list[RecurrentEntry] = []
    two_way: bool = False  # the masks are not causal
    pooling: Literal["mean", "first", "last"] | None = None  # what the weights that pool a text's tokens should take


class Pooled(Struct, frozen=True):
    """What a model that embeds or ranks is given, and what it gives for each text."""

    width: Size
    opening: tuple[Token, ...]
    separators: tuple[Token, ...]  # between a query and a text
    closing: tuple[Token, ...]
    template: str | None = None  # has a {query} and a {document}, and takes the place of those tokens
    probability: bool = False  # the score is the sigmoid of the graph's logit


class Result(NamedTuple):
    """The output that has a vector for each token, or for each text."""

    name: str
    width: int


class Defect(Struct, frozen=True):
    """A fault that was found in the artefacts of an earlier release."""

    text: str
    fatal: bool  # it shows within the length that the model was trained on, so `verify` fails


class Manifest(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    ggmlc: str
    target: str
    task: str = "generate"
    source: Source
    lora: Source | None
    mmproj: Source | None = None
    model: Model
    options: Options
    limits: Limits
    weights: Weights
    stream_divisor: Size = 1  # the graph carries its residual stream divided by this, to fit float16
    interface: Interface
    host_cache: HostCache | None
    pooled: Pooled | None = None
    vision: Vision | None = None
    template_runs: bool  # the chat template was tried, and neither failed nor ran away
    details: dict[str, Any]  # the target's own
    checked: list[str]
    not_checked: list[str]
    defects: list[Defect] = []
    files: dict[str, Checksum]

    @property
    def result(self) -> Result:
        return Result(self.interface.outputs[0].name, self.pooled.width if self.pooled else self.model.vocabulary)

    def save(self, folder: Path) -> None:
        (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


class _Version(Struct):
    format: int


def parse_manifest(data: bytes) -> Manifest:
    try:
        if (version := msgspec.json.decode(data, type=_Version).format) > FORMAT:
            raise GgmlcError(f"The artefact has format {version}; this ggmlc reads up to {FORMAT}.", "Upgrade ggmlc.")
        manifest = msgspec.json.decode(data, type=Manifest)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DamagedArtifactError(f"{MANIFEST} is damaged: {quoted(str(error), 200)}.") from None
    for name in manifest.files:
        if not _FILE_NAME.fullmatch(name):
            raise DamagedArtifactError(f"{MANIFEST} lists {quoted(name)}, which is not a plain file name.")
    return manifest
