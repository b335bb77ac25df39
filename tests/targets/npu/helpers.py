"""What the NPU tests share."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import msgspec

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.folder import Artifact
from ggmlc.targets.session import Sampling
from tests.helpers.cases import EVERY_CASE
from tests.helpers.parts import with_experts
from tests.helpers.tiny import Type, decoder
from tests.helpers.tools import TOOLS

WINE_PYTHON = TOOLS / "wine" / "python"


def deepened(case, layers, *kinds):
    """A case with its layers repeated, and in these types. The pipeline cuts a deep model up, and a shallow one not."""
    model = EVERY_CASE[case] if isinstance(case, str) else case
    period = model.keys["block_count"]
    per_layer = [key for key, value in model.keys.items() if isinstance(value, list) and "rope" not in key]
    keys = model.keys | {key: (model.keys[key] * layers)[:layers] for key in per_layer}
    tensors = {tensor: value for tensor, value in model.tensors.items() if not tensor.startswith("blk.")}
    for layer in range(layers):
        prefix = f"blk.{layer % period}."
        own = {tensor: value for tensor, value in model.tensors.items() if tensor.startswith(prefix)}
        tensors |= {f"blk.{layer}.{tensor.removeprefix(prefix)}": value for tensor, value in own.items()}
    for tensor, axis in ("per_layer_token_embd.weight", 1), ("per_layer_model_proj.weight", 0):
        if tensor in tensors:
            shape = list(tensors[tensor].shape)
            shape[axis] = shape[axis] // period * layers
            tensors[tensor] = replace(tensors[tensor], shape=tuple(shape))
    deep = replace(model, keys=keys | {"block_count": layers}, tensors=tensors)
    narrow = {tensor: value for tensor, value in tensors.items() if value and value.shape[-1] % 32}
    return deep.quantized(*kinds).with_tensors(narrow, feature=False) if kinds else deep


def many_experts(count, used=4, width=64, layers=8):
    """A mixture that is deep enough for the pipeline to run only its chosen experts."""
    return with_experts(decoder("llama", width=width, hidden=width, layers=layers), count, used, width)


def deep_mixture(name):
    """A case with at least eight layers of experts. They are float16, as on the NPU: rounding could tip a router."""
    model = EVERY_CASE[name].with_keys({"leading_dense_block_count": None}, feature=False)
    experts = {key: replace(each, kind=Type.F16) for key, each in model.tensors.items() if each and "_exps.w" in key}
    return deepened(model.with_tensors(experts), {"nemotron_h_moe": 24, "qwen35moe": 12}.get(name, 8))


def generated(model, prompt, count=6):
    """Greedy tokens from GenAI, for ids that no text need spell."""
    tokens = []
    model._generator(prompt, Sampling(count, 0.0, 0, ()), lambda token: tokens.append(token) or True)
    return tokens


def read_config(folder):
    return json.loads((Path(folder) / "npu_config.json").read_bytes())


def rewrite(folder, name, data):
    """Change a file and its checksum alike, as the maker of a foreign artefact could."""
    (folder / name).write_bytes(data)
    manifest = Artifact.open(folder).manifest
    msgspec.structs.replace(manifest, files=manifest.files | {name: Checksum.of_file(folder / name)}).save(folder)


def compile_under_wine(folder, *arguments):
    """`ggmlc compile --target npu` in a Windows Python. Paths are relative to `folder`."""
    command = [WINE_PYTHON, "-m", "ggmlc", "compile", "--target", "npu", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", timeout=1800)
