"""Turns a GGUF file into a program. It refuses a file with any key or tensor that the program does not account for."""

from typing import NamedTuple

from ggmlc.frontends.gguf.model_file import ModelFile
from ggmlc.frontends.gguf.tensors import Tensors
from ggmlc.frontends.models.architectures import ARCHITECTURES
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.projections import Adapter
from ggmlc.frontends.models.tracer import Tracer
from ggmlc.ir.program import Program
from ggmlc.support.errors import GgmlcError, UnsupportedModelError, quoted


class Traced(NamedTuple):
    program: Program
    stream_divisor: int  # what the architecture needs its residual stream divided by, to fit float16
    notes: list[str]  # what the user should know about how the file was read


def read_config(file: ModelFile) -> Config:
    name, kind = file.metadata.text("general.architecture"), file.metadata.text("general.type", "model")
    if kind == "adapter":
        raise GgmlcError(f"{file.name} is a LoRA adapter, not a model.", "Give its base model, and this with --lora.")
    if kind == "mmproj" or name == "clip":
        raise GgmlcError(f"{file.name} is a vision projector.", "Give the language model that it was published with.")
    if not file.tensors:
        raise GgmlcError(f"{file.name} holds only a vocabulary, and no weights.", "Give the file of the whole model.")
    if name not in ARCHITECTURES:
        raise UnsupportedModelError(
            f"The architecture {quoted(name)} is not supported.", f"Choose a model of: {', '.join(ARCHITECTURES)}."
        )
    keys = file.metadata.under(name)
    if not keys.flag("attention.causal", True) or keys.integer("pooling_type", 0) > 0:
        raise UnsupportedModelError(f"{file.name} is an embedding or ranking model, and generates no text.")
    if any(key.startswith("prism.hadamard.") for key in file.metadata.values):
        raise UnsupportedModelError(f"{file.name} has Hadamard-rotated weights, which are not supported.")
    return Config.read(name, keys)


def trace(file: ModelFile, config: Config, context: int, lora: ModelFile | None = None) -> Traced:
    """Only LongRoPE depends on `context`."""
    tensors, adapter = Tensors(file), Adapter(lora, config.architecture) if lora else None
    model, tracer = ARCHITECTURES[config.architecture](config), Tracer(config, tensors, adapter, context)
    program = model.trace(tracer)

    skipped = tuple(f"blk.{index}." for index in config.skipped_layers)
    tensors.skip(name for name in file.tensors if name.startswith(skipped))
    tensors.require_all_taken()
    if adapter:
        adapter.tensors.require_all_taken()
    _require_keys_read(config)
    for graph in program.graphs.values():
        graph.verify()
    return Traced(program, model.stream_divisor, tracer.notes)


def _require_keys_read(config: Config) -> None:
    config.keys.ignore("tensor_data_layout", "vocab_size")  # the tensors themselves tell both
    if unread := config.keys.unread():
        listed = ", ".join(quoted(config.keys.prefix + key) for key in unread[:5])
        raise UnsupportedModelError(f"The model sets {listed}, which may change its answers and is not supported.")
