from importlib.util import find_spec

import pytest

_PACKAGES = {"ascend": ("onnx", "onnxruntime"), "qnn": ("onnx", "onnxruntime_qnn"), "circle": ("onert",)}


def skip_without(target):
    """Without importing ONNX Runtime, whose telemetry must be turned off first."""
    if not all(map(find_spec, _PACKAGES.get(target, ()))):
        pytest.skip(f"needs the {target} extra")
