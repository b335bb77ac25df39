"""Takes a file's tensors by name and expected shape, and notices any that nothing took."""

import fnmatch
import math
from collections.abc import Iterable

from ggmlc.frontends.gguf.model_file import ModelFile
from ggmlc.ir import ops
from ggmlc.support.errors import DamagedModelError, UnsupportedModelError, quoted
from ggmlc.weights.form import Element
from ggmlc.weights.views import as_floats
from ggmlc.weights.weight import StoredWeight


class Tensors:
    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self._taken: dict[str, StoredWeight | None] = {}
        self._hidden: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.file.tensors and name not in self._hidden

    def hide(self, *patterns: str) -> list[str]:
        """From now on, the file seems to lack the tensors that match. Returns their names."""
        names = [name for pattern in patterns for name in fnmatch.filter(self.file.tensors, pattern)]
        self._hidden.update(names)
        self.skip(names)
        return names

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise DamagedModelError(f"{self.file.name} lacks the tensor {quoted(name)}.")
        return self.file.tensors[name].shape

    def matrix(self, name: str, *shape: int) -> StoredWeight:
        """The tensor, with all axes but the last merged into rows."""
        found = self.shape(name)
        if _without_leading_ones(found) != _without_leading_ones(shape):
            raise DamagedModelError(
                f"The tensor {quoted(name)} of {self.file.name} has the shape {list(found)}, "
                f"but the model's keys call for {list(shape)}."
            )
        if weight := self._taken.get(name):
            return weight
        info = self.file.tensors[name]
        if info.format is None:
            raise UnsupportedModelError(
                f"The tensor {quoted(name)} is of {info.type_name}, which is not supported.",
                "Choose another quantisation of this model, such as Q4_K_M.",
            )
        weight = StoredWeight.in_file(name, math.prod(shape[:-1]), shape[-1], info.format, info.path, info.offset)
        self._taken[name] = weight
        return weight

    def constant(self, name: str, *shape: int) -> ops.Constant:
        return ops.Constant(as_floats(self.matrix(name, *shape), Element.F32), shape)

    def skip(self, names: Iterable[str]) -> None:
        for name in names:
            self._taken.setdefault(name, None)

    def require_all_taken(self) -> None:
        if left := [name for name in self.file.tensors if name not in self._taken]:
            listed = ", ".join(map(quoted, left[:3])) + (f" and {len(left) - 3} more" if len(left) > 3 else "")
            raise UnsupportedModelError(
                f"{self.file.name} has tensors that the model has no place for: {listed}.",
                "Leaving them out could change its answers; choose a file that llama.cpp's converter made for it.",
            )


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _without_leading_ones(shape[1:]) if shape[:1] == (1,) else shape
