"""Reads a vision projector, llama.cpp's mmproj file, and checks that it is made for a language model."""

import math
import re
from dataclasses import replace

import numpy as np

from ggmlc.frontends.gguf.built_in_towers import as_projector
from ggmlc.frontends.gguf.header import TensorInfo
from ggmlc.frontends.gguf.model_file import ModelFile
from ggmlc.frontends.gguf.tensors import Tensors
from ggmlc.frontends.models.config import MAX_LAYERS, Config
from ggmlc.frontends.models.towers import PROJECTORS
from ggmlc.frontends.models.towers.tracer import Tower, TowerTracer
from ggmlc.ir.program import Task
from ggmlc.support.errors import GgmlcError, UnsupportedModelError, quoted
from ggmlc.support.strings import Strings
from ggmlc.tokenizer.vocabulary import Kind, SentencePiece, Vocabulary

_OF_SOUND = ("a.", "mm.a.")
_ITS_OWN = "Give the mmproj file that was published with the model."


def trace_tower(file: ModelFile, model: Config, most_tokens: int) -> Tower:
    """`most_tokens` bounds the size of a picture, for a tower that takes several sizes."""
    file = as_projector(file)
    kind, keys = _kind(file), file.metadata.under("clip.vision")
    if model.task is not Task.GENERATE:
        raise GgmlcError("--mmproj does not apply to a model that embeds or ranks.", "Leave it out.")
    if model.architecture not in (meant_for := PROJECTORS[kind].architectures):
        raise GgmlcError(
            f"{file.name} is a projector for {quoted(meant_for[0])} models, and not for {quoted(model.architecture)}.",
            _ITS_OWN,
        )
    width, layers = keys.size("embedding_length"), keys.size("block_count", least=kind != "gemma4uv", most=MAX_LAYERS)
    tensors = Tensors(replace(file, tensors=_as_in_a_decoder(file, width)))
    config = Config(kind, Task.EMBED, False, keys, width, layers, most_tokens, 0, range(0))
    tower = PROJECTORS[kind].trace(TowerTracer(config, tensors, kind, most_tokens))
    tensors.require_all_taken()
    deepstack = model.keys.size("n_deepstack_layers", tower.deepstack, least=0)
    if (tower.width, tower.deepstack) != (model.width, min(deepstack, model.layers)):
        raise GgmlcError(
            f"{file.name} is the projector of another model: it gives {1 + tower.deepstack} x {tower.width:,} numbers "
            f"for a token, and this model takes {1 + deepstack} x {model.width:,}.",
            _ITS_OWN,
        )
    return tower


def with_markers(vocabulary: Vocabulary, tower: Tower) -> Vocabulary:
    """Converters drop the token that stands for a picture, since llama.cpp needs none. It is added after the others."""
    vision, texts = tower.vision, list(vocabulary.tokens)
    ids = {text: token for token, text in enumerate(texts) if text.startswith(b"<")}
    frame = [text.encode() for text in re.findall("<.*?>", vision.before + vision.after)]
    if absent := [text.decode() for text in frame if text not in ids]:
        raise GgmlcError(f"The model has no token {quoted(absent[0])}, so it was not trained on pictures.", _ITS_OWN)
    markers = [text.encode() for text in (vision.marker, *tower.spare_tokens)]
    added, model = [text for text in markers if text not in ids], vocabulary.model
    kinds = np.pad(vocabulary.kinds, (0, len(added)), constant_values=Kind.CONTROL)
    kinds[[ids[text] for text in frame + markers if text in ids]] = Kind.CONTROL
    if isinstance(model, SentencePiece):
        model = replace(model, scores=np.pad(model.scores, (0, len(added))))
    return replace(vocabulary, tokens=Strings.of(texts + added), kinds=kinds, model=model)


def _kind(file: ModelFile) -> str:
    keys = file.metadata
    if keys.text("general.architecture", "") != "clip":
        raise GgmlcError(f"{file.name} is not a vision projector.", "Give the file whose name has mmproj in it.")
    if "clip.vision.embedding_length" not in keys:
        raise GgmlcError(f"{file.name} is a projector for sound, and not for pictures.", "Leave out --mmproj.")
    # The oldest files, which are LLaVA's, name no type.
    kind = keys.text("clip.projector_type", "") or keys.text("clip.vision.projector_type", "mlp")
    if kind not in PROJECTORS:
        raise UnsupportedModelError(
            f"The projector type {quoted(kind)} is not supported.",
            f"These are: {', '.join(PROJECTORS)}. Without --mmproj, the model compiles for text alone.",
        )
    return kind


def _as_in_a_decoder(file: ModelFile, width: int) -> dict[str, TensorInfo]:
    """The tower's tensors, by the names that blocks look for. Its kernels become matrices."""
    down = file.tensors.get("v.blk.0.ffn_down.weight")
    swaps = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"} if down and down.shape[:1] != (width,) else {}  # in old files
    words, tensors = {"attn_out": "attn_output", **swaps}, {}
    for name, info in file.tensors.items():
        if not name.startswith(_OF_SOUND):
            is_kernel = name.startswith("v.patch_embd.weight") and math.prod(info.shape) % width == 0
            renamed = ".".join(words.get(word, word) for word in name.removeprefix("v.").split("."))
            tensors[renamed] = replace(info, shape=(width, math.prod(info.shape) // width)) if is_kernel else info
    return tensors
