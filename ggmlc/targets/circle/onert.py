"""Runs a Circle file through onert's C API, in this process.

The wheel's Python API cannot choose a signature, and garbles an output that another operator also reads.
"""

import ctypes
import mmap
import os
import sysconfig
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggmlc.formats.circle.schema import Operator, Type, circle
from ggmlc.ir.node import Array
from ggmlc.support.errors import DamagedArtifactError, GgmlcError, quoted
from ggmlc.support.extras import installer

_ELEMENTS: dict[int, tuple[type, int]] = {Type.FLOAT32: (np.float32, 0), Type.INT32: (np.int32, 1)}  # with NNFW_TYPE
_VERSION = "0.2.0.dev250922"  # 0.1.0 crashes without AVX-512
_BACKENDS = b"ggml;cpu"  # onert skips a name that it lacks. Its later versions move the block kernels to `ggml`.


def install_command() -> str:
    """onert has no wheel for a Python after 3.12. That one will do, because its C library does not need Python."""
    folder = sysconfig.get_path("platlib")
    return f'{installer()} --python-version 3.12 --no-deps --target "{folder}" onert=={_VERSION}'


def library_path() -> Path:
    spec = find_spec("onert")
    if spec is None or spec.origin is None:
        raise GgmlcError(
            "Running a Circle model needs the package onert, which is not installed.",
            f"It needs Linux. There, run: {install_command()}",
        )
    return Path(spec.origin).parent / "native" / "libonert.so"


class Port(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: type
    nnfw_type: int


class Signature(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]


class OnertModel:
    def __init__(self, path: Path) -> None:
        self.signatures = _read_signatures(path)
        self._name = quoted(path.name)
        self._library = ctypes.CDLL(str(library_path()))
        self._session = ctypes.c_void_p()
        self._library.nnfw_create_session(ctypes.byref(self._session))
        self._call("load_model_from_file", os.fsencode(path))
        self._call("set_available_backends", _BACKENDS)
        self._call("prepare")

    def run(self, signature: str, values: Mapping[str, Array]) -> dict[str, Array]:
        """onert reads the inputs where they lie, and writes straight into the results."""
        inputs, outputs = self.signatures[signature]
        self._call("set_signature_run", signature.encode())
        for port in inputs:
            if port.name not in values or values[port.name].shape != port.shape:
                raise DamagedArtifactError(f"The manifest does not fit the input {quoted(port.name)} of {self._name}.")
        feeds: list[Array] = [np.ascontiguousarray(values[port.name], port.dtype) for port in inputs]
        results: list[Array] = [np.empty(port.shape, port.dtype) for port in outputs]
        for function, ports, arrays in (("set_input", inputs, feeds), ("set_output", outputs, results)):
            for index, (port, array) in enumerate(zip(ports, arrays, strict=True)):
                self._call(function, index, port.nnfw_type, array.ctypes, ctypes.c_size_t(array.nbytes))
        self._call("run")
        return {port.name: array for port, array in zip(outputs, results, strict=True)}

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"nnfw_{function}")(self._session, *arguments):
            raise RuntimeError(f"nnfw_{function} gave status {status} for {self._name}")


def _read_signatures(path: Path) -> dict[str, Signature]:
    """Read from the file, because onert's C API does not give the names of inputs and outputs."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        model = circle.Model.Model.GetRootAs(data)
        for code in map(model.OperatorCodes, range(model.OperatorCodesLength())):
            if Operator.RUN_MODEL in (code.BuiltinCode(), code.DeprecatedBuiltinCode()):
                raise DamagedArtifactError(f"{quoted(path.name)} would have onert open another file.")
        entries = (model.SignatureDefs(i).SubgraphIndex() for i in range(model.SignatureDefsLength()))
        return {
            subgraph.Name().decode(): Signature(
                [_port(subgraph.Tensors(subgraph.Inputs(i))) for i in range(subgraph.InputsLength())],
                [_port(subgraph.Tensors(subgraph.Outputs(i))) for i in range(subgraph.OutputsLength())],
            )
            for subgraph in map(model.Subgraphs, entries)
        }


def _port(tensor: Any) -> Port:
    return Port(
        tensor.Name().decode(), tuple(map(tensor.Shape, range(tensor.ShapeLength()))), *_ELEMENTS[tensor.Type()]
    )
