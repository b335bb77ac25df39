"""The programs that the scripts in .ci install for the slow tests."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

TOOLS = Path(os.environ.get("GGMLC_TOOLS") or Path.home() / ".cache" / "ggmlc-tools")
LLAMA = TOOLS / "llama"
_TORCH_PYTHON = os.environ.get("GGMLC_TORCH_PYTHON")

needs_llama_source = pytest.mark.skipif(
    not LLAMA.exists() and not os.environ.get("CI"), reason="needs .ci/install-llama-source"
)


def converted(repository, kind="f16", *options, repair=None):
    """A trained model through llama.cpp's own converter, which needs PyTorch. `repair` edits a copy of its folder."""
    if not (path := LLAMA / f"{repository.split('/')[1]}-{kind}{''.join(options)}.gguf").exists():
        if not _TORCH_PYTHON:
            pytest.skip("needs GGMLC_TORCH_PYTHON, a Python that has torch, transformers and sentencepiece")
        from ggmlc.support.hub_library import hub

        wanted, unwanted = ["*.json", "*.txt", "*.model", "*.jinja", "model.safetensors"], ["onnx/*"]
        folder = hub.snapshot_download(repository, allow_patterns=wanted, ignore_patterns=unwanted)
        converter = [_TORCH_PYTHON, LLAMA / "source" / "convert_hf_to_gguf.py"]
        with tempfile.TemporaryDirectory() as scratch:
            if repair:
                repair(folder := shutil.copytree(folder, Path(scratch, path.stem)))
            subprocess.run([*converter, folder, "--outtype", kind, "--outfile", f"{path}.part", *options], check=True)
        Path(f"{path}.part").rename(path)
    return path
