"""Qualcomm's compiler and runtime. They can crash, so `Hexagon` lives only in a child process."""

import platform
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ggmlc.ir.node import Array
from ggmlc.support.extras import missing_extra
from ggmlc.targets.onnx.session import run_session
from ggmlc.targets.qnn.socs import Soc

EMULATED = platform.machine().lower() in ("x86_64", "amd64")
_PROVIDER = "QNNExecutionProvider"
# As in Qualcomm's own exports of language models. The parts of a graph share one spill-fill buffer.
_COMPILING = {"htp_graph_finalization_optimization_mode": "3", "vtcm_mb": "8", "enable_htp_spill_fill_buffer": "1"}
_RUNNING = {"htp_performance_mode": "burst", "rpc_control_latency": "100"}


class Hexagon:
    def __init__(self, soc: Soc, shared: bool) -> None:
        import onnxruntime_qnn

        from ggmlc.targets.onnx.library import ort

        ort.register_execution_provider_library(_PROVIDER, onnxruntime_qnn.get_library_path())
        self._ort, self._soc, self._shared = ort, soc, shared
        self._devices = [device for device in ort.get_ep_devices() if device.ep_name == _PROVIDER]
        self._backend = onnxruntime_qnn.get_qnn_htp_path()
        # Only a real NPU offers memory that it shares with the host.
        offers = (device.memory_info(ort.OrtDeviceMemoryType.HOST_ACCESSIBLE) for device in self._devices)
        self._shared_memory = next(filter(None, offers), None)
        self._buffers: dict[str, Any] = {}
        self._sessions: dict[Path, Any] = {}

    def compile(self, source: Path, wrapper: Path, last: bool) -> None:
        """Write the context binary beside `wrapper`, a graph of one node that names it."""
        settings = {"ep.context_enable": "1", "ep.context_embed_mode": "0", "ep.context_file_path": str(wrapper)}
        if self._shared and last:
            settings["ep.stop_share_ep_contexts"] = "1"
        self._sessions[wrapper] = self._session(source, _COMPILING, settings)

    def allocate(self, name: str, shape: tuple[int, ...]) -> Array:
        """Zeros for an input. The NPU reads shared memory where it lies, and any other is copied at each step."""
        value = self._ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float16, memory_info=self._shared_memory)
        self._buffers[name] = value
        view: Array = value.numpy()
        view[...] = 0
        return view

    def run(self, wrapper: Path, feeds: Mapping[str, Array]) -> dict[str, Array]:
        if wrapper not in self._sessions:
            memory = {"enable_htp_shared_memory_allocator": "1"} if self._shared_memory else {}
            self._sessions[wrapper] = self._session(wrapper, _RUNNING | memory, {})
        return run_session(self._sessions[wrapper], {**feeds, **self._buffers})

    def _session(self, path: Path, provider_options: Mapping[str, str], settings: Mapping[str, str]) -> Any:
        options = self._ort.SessionOptions()
        chip = {"backend_path": self._backend, "soc_model": str(self._soc.model), "offload_graph_io_quantization": "0"}
        options.add_provider_for_devices(self._devices, {**chip, **provider_options})
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_session_config_entry("ep.share_ep_contexts", str(int(self._shared)))
        for key, value in settings.items():
            options.add_session_config_entry(key, value)
        return self._ort.InferenceSession(path, options, enable_fallback=False)


def require_installed() -> None:
    if not all(map(find_spec, ("onnxruntime", "onnxruntime_qnn"))):
        raise missing_extra("qnn")
