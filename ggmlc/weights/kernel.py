"""Compiles a function of `Lanes` for this processor, at its first use. It runs without Python's lock."""

import ctypes
from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggmlc.weights.lanes import Lanes, Loaded

type Function = Callable[..., Sequence[Lanes]]

_COMPILING = Lock()


class _Code(NamedTuple):
    run: Callable[..., None]
    results: Sequence[Lanes]  # they keep the tables alive
    engine: Any  # and it, the machine code


class Kernel:
    """Each step of its loop gives the function the next `sizes` bytes of the inputs, and stores what it returns."""

    def __init__(self, function: Function, *sizes: int) -> None:
        self._function, self._sizes = function, sizes
        self._code: _Code | None = None

    def __call__(self, *inputs: NDArray[Any]) -> list[NDArray[np.uint8]]:
        """Each result has a row of bytes for each row of the first input."""
        with _COMPILING:
            code = self._code = self._code or _compiled(self._function, self._sizes)
        given, step = inputs[0].nbytes, self._sizes[0]
        steps, arrays = -(-given // step), [np.ascontiguousarray(array) for array in inputs]
        if any(array.nbytes * step != given * size for array, size in zip(arrays, self._sizes, strict=True)):
            raise ValueError("the inputs of a kernel have different counts of steps")
        if given % step:
            arrays = [
                np.resize(array, steps * size // array.itemsize)
                for array, size in zip(arrays, self._sizes, strict=True)
            ]
        results = [np.empty(steps * lanes.size * lanes.dtype.itemsize, np.uint8) for lanes in code.results]
        code.run(steps, *(array.ctypes.data for array in (*arrays, *results)))
        return [result[: result.size * given // (steps * step)].reshape(len(inputs[0]), -1) for result in results]


def kernel(*sizes: int) -> Callable[[Function], Kernel]:
    return lambda function: Kernel(function, *sizes)


class _Named(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def _source(results: Sequence[Lanes], input_sizes: Sequence[int]) -> str:
    """A loop in LLVM's assembly language. `%atN` points into the Nth array, the inputs coming first."""
    sizes = [*input_sizes, *(lanes.size * lanes.dtype.itemsize for lanes in results)]
    body = [f"%at{n} = getelementptr [{size} x i8], ptr %array{n}, i64 %step" for n, size in enumerate(sizes)]
    names: dict[Lanes, _Named] = {}

    def named(lanes: Lanes) -> _Named:
        if lanes not in names:
            instruction = lanes.instruction.format(*map(named, lanes.operands))
            names[lanes] = _Named(lanes.type, f"%v{len(names)}")
            body.append(f"{names[lanes].name} = {instruction}")
        return names[lanes]

    for n, lanes in enumerate(results, len(input_sizes)):
        body.append(f"store {named(lanes)}, ptr %at{n}, align 1")
    return f"""
        define void @run(i64 %steps, {", ".join(f"ptr noalias %array{n}" for n in range(len(sizes)))}) nounwind {{
        start:
            br label %loop
        loop:
            %step = phi i64 [0, %start], [%next, %loop]
            {"\n".join(body)}
            %next = add i64 %step, 1
            %more = icmp ult i64 %next, %steps
            br i1 %more, label %loop, label %end
        end:
            ret void
        }}"""


def _compiled(function: Function, sizes: Sequence[int]) -> _Code:
    from llvmlite import binding as llvm  # it takes a tenth of a second, which only reading weights should pay

    results = function(*(Loaded.at(f"%at{n}", 0, size) for n, size in enumerate(sizes)))
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_source(results, sizes)), machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (len(sizes) + len(results)))
    return _Code(signature(engine.get_function_address("run")), results, engine)
