"""Turns a GGUF file into a program. It refuses a file with a tensor or an unknown key that it has no use for."""

from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple

from ggmlc.frontends.gguf.known_keys import KNOWN_KEYS
from ggmlc.frontends.gguf.model_file import ModelFile
from ggmlc.frontends.gguf.tensors import Tensors
from ggmlc.frontends.models.architectures import ARCHITECTURES, ENCODERS
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.encoder import read_task, trace_pooled
from ggmlc.frontends.models.projections import Adapter
from ggmlc.frontends.models.seeing import SeeingTracer
from ggmlc.frontends.models.stack import Stack
from ggmlc.frontends.models.towers.tracer import Tower
from ggmlc.frontends.models.tracer import StepTracer, TextTracer, Tracer
from ggmlc.ir.program import MAIN, Program, Task
from ggmlc.support.errors import GgmlcError, UnsupportedModelError, quoted

_DRAFTERS = ("eagle3", "dflash", "dspark", "gemma4-assistant")
_GIVE_THE_MODEL = "Give the language model that it was published with."


class Traced(NamedTuple):
    program: Program
    stream_divisor: int  # what the architecture needs its residual stream divided by, to fit float16
    notes: list[str]  # what the user should know about how the file was read


def read_config(file: ModelFile) -> Config:
    _require_model(file)
    if (name := file.metadata.text("general.architecture")) not in (known := [*ARCHITECTURES, *ENCODERS]):
        near = get_close_matches(name[:100], known, 3, 0.7)
        hint = f"The nearest that are: {', '.join(near)}. " if near else ""
        raise UnsupportedModelError(
            f"The architecture {quoted(name)} is not supported.", f"{hint}docs/models.md lists them all."
        )
    keys = file.metadata.under(name)
    if any(key.startswith("prism.hadamard.") for key in file.metadata.values):
        raise UnsupportedModelError(f"{file.name} has Hadamard-rotated weights, which are not supported.")
    causal = keys.flag("attention.causal", True) and name not in ENCODERS
    config = Config.read(name, read_task(keys, file.tensors, causal), causal, keys)
    if config.skipped_layers and not any(tensor.startswith("blk.0.") for tensor in file.tensors):
        raise GgmlcError(f"{file.name} holds only the MTP layers, which draft tokens for a model.", _GIVE_THE_MODEL)
    return config


def trace(
    file: ModelFile, config: Config, context: int, lora: ModelFile | None = None, tower: Tower | None = None
) -> Traced:
    """Only LongRoPE depends on `context`."""
    tensors, adapter = Tensors(file), Adapter(lora, config.architecture) if lora else None
    model: Stack
    tracer: Tracer
    if config.task is Task.GENERATE:
        model, given = ARCHITECTURES[config.architecture](config), (config, tensors, adapter, context)
        tracer = SeeingTracer(*given, tower) if tower else StepTracer(*given)
        graph = model.trace(tracer, model.embedded(tracer))
    else:
        model = (ENCODERS.get(config.architecture) or ARCHITECTURES[config.architecture])(config)
        graph = trace_pooled(model, tracer := TextTracer(config, tensors, adapter, context))
    program = Program(config.task, {MAIN: graph})
    if isinstance(tracer, SeeingTracer):
        program = replace(program, vision=tracer.tower.vision, towers=tracer.tower.graphs)

    skipped = tuple(f"blk.{index}." for index in config.skipped_layers)
    tensors.skip(name for name in file.tensors if name.startswith(skipped))
    tensors.require_all_taken()
    if adapter:
        adapter.tensors.require_all_taken()
    _require_keys_known(config)
    for graph in program.graphs.values():
        graph.verify()
    return Traced(program, model.stream_divisor, tracer.notes)


def _require_model(file: ModelFile) -> None:
    name, kind = file.metadata.text("general.architecture", ""), file.metadata.text("general.type", "model")
    if kind == "adapter":
        raise GgmlcError(f"{file.name} is a LoRA adapter, not a model.", "Give its base model, and this with --lora.")
    if kind == "imatrix":
        raise GgmlcError(f"{file.name} is an importance matrix, which llama.cpp quantises with.", _GIVE_THE_MODEL)
    if kind == "mmproj" or name == "clip":
        raise GgmlcError(f"{file.name} is a vision projector.", "Give its language model, and this with --mmproj.")
    if name in _DRAFTERS:
        raise GgmlcError(f"{file.name} is a drafter, which only guesses tokens for a model.", _GIVE_THE_MODEL)
    if name and not file.tensors:
        raise GgmlcError(f"{file.name} holds only a vocabulary, and no weights.", "Give the file of the whole model.")


def _require_keys_known(config: Config) -> None:
    if unknown := [key for key in config.keys.unread() if key not in KNOWN_KEYS]:
        listed = ", ".join(quoted(config.keys.prefix + key) for key in unknown[:5])
        raise UnsupportedModelError(
            f"The model sets {listed}, which neither ggmlc nor llama.cpp knows, and which may change its answers.",
            "To compile it as if a key were absent, name that key with --ignore-key.",
        )
