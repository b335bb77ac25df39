"""The only place that imports OpenVINO's packages."""

import sys

__all__ = ["genai", "ov"]

# `import openvino` also imports its model converter if it can, and that import sends a usage event.
# Hiding the converter for the moment sends nothing and leaves the user's telemetry settings alone.
_CONVERTER = "openvino.tools.ovc"
_hidden = sys.modules.setdefault(_CONVERTER, None) is None  # type: ignore[arg-type]
try:
    import openvino as ov
    import openvino_genai as genai
finally:
    if _hidden:
        del sys.modules[_CONVERTER]
