"""Qualcomm's compiler and runtime. They can crash, so `Hexagon` lives only in a child process."""

import platform
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ggmlc.ir.node import Array
from ggmlc.support.child import Child, log_ending
from ggmlc.support.extras import missing_extra
from ggmlc.targets.onnx.session import run_session

EMULATED = platform.machine().lower() in ("x86_64", "amd64")
_PROVIDER = "QNNExecutionProvider"


class Hexagon:
    def __init__(self, soc: str, shared: bool) -> None:
        import onnxruntime_qnn

        from ggmlc.targets.onnx.library import ort

        ort.register_execution_provider_library(_PROVIDER, onnxruntime_qnn.get_library_path())
        self._ort, self._shared = ort, shared
        self._devices = [device for device in ort.get_ep_devices() if device.ep_name == _PROVIDER]
        self._provider_options = {
            "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
            "soc_model": soc,
            "offload_graph_io_quantization": "0",
        }
        self._sessions: dict[Path, Any] = {}

    def compile(self, source: Path, wrapper: Path, last: bool) -> None:
        """Write the context binary beside `wrapper`, a graph of one node that names it."""
        settings = {"ep.context_enable": "1", "ep.context_embed_mode": "0", "ep.context_file_path": str(wrapper)}
        if self._shared and last:
            settings["ep.stop_share_ep_contexts"] = "1"
        self._sessions[wrapper] = self._session(source, settings)

    def run(self, wrapper: Path, feeds: Mapping[str, Array]) -> dict[str, Array]:
        if wrapper not in self._sessions:
            self._sessions[wrapper] = self._session(wrapper, {})
        return run_session(self._sessions[wrapper], feeds)

    def _session(self, path: Path, settings: Mapping[str, str]) -> Any:
        options = self._ort.SessionOptions()
        options.add_provider_for_devices(self._devices, self._provider_options)
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_session_config_entry("ep.share_ep_contexts", str(int(self._shared)))
        for key, value in settings.items():
            options.add_session_config_entry(key, value)
        return self._ort.InferenceSession(path, options, enable_fallback=False)


def require_installed() -> None:
    if not all(map(find_spec, ("onnxruntime", "onnxruntime_qnn"))):
        raise missing_extra("qnn")


def start(what: str, soc: str, shared: bool, next_step: str) -> Child[Hexagon]:
    """Only the log names the nodes that Qualcomm's compiler refused, so an error quotes it."""
    return Child(what, partial(Hexagon, soc, shared), next_step=next_step, explain=log_ending)
