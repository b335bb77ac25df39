"""Parses a bundle, whoever wrote it. The file is untrusted, and none of its parameters' bytes are read."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ggmlc.formats.mindir.schema import ELEMENTS, REFERENCE, Proto, Value, value_of
from ggmlc.formats.mindir.wire import skim
from ggmlc.formats.onnx import Location
from ggmlc.support.errors import DamagedArtifactError, GgmlcError, quoted
from ggmlc.targets.ascend import bundle as names
from ggmlc.targets.ascend.bundle import Bundle, DynamicCache, RefData, Tensor

MAX_RANK = 16
# These only arrange values or order effects.
_NOT_COMPUTING = {"Constant", "TupleGetItem", "MakeTuple", "MakeList", "Return", "Depend", "Load", "UpdateState"}
_BY_DATA_TYPE = {element.data_type: name for name, element in ELEMENTS.items()}
_BY_TYPE_ID = {element.type_id: name for name, element in ELEMENTS.items()}
_PAYLOAD_TYPE = ELEMENTS["uint8"].data_type, 1  # and rank
_FLAGS = {"0": False, "1": True}


def read_bundle(path: Path) -> Bundle:
    model = skim(path)
    node, attributes = _custom_node(model, path)
    inputs = {value.name: value for value in model.graph.input}
    parameters = {parameter.name: parameter for parameter in model.graph.parameter}
    if strays := [name for name in node.input if name not in inputs and name not in parameters]:
        raise DamagedArtifactError(f"The Custom node takes {quoted(strays[0])}, which the graph lacks.")
    listed = _converted(attributes.pop(names.REF_DATA, []), list[str], "The names of the ref data are not text.")
    last = parameters.get(node.input[-1]) if node.input else None
    if last is None or _plain(last.name) in listed or (last.data_type, len(last.dims)) != _PAYLOAD_TYPE:
        raise DamagedArtifactError("The payload is misplaced: the Custom node's last input must be its bytes.")
    if not last.external_data.length:
        raise DamagedArtifactError("The payload is empty.")
    zeros = _zero_ref_data(attributes.pop(names.ZERO_REF_DATA, []))
    feeding = {_plain(name): parameters[name] for name in node.input if name in parameters}
    dynamic_cache = _dynamic_cache(attributes.pop(names.DYNAMIC_CACHE, None))
    attributes |= _unpacked(attributes.pop("attr", []))
    return Bundle(
        model.graph.name,
        [_tensor(tensor, _plain(name)) for name, value in inputs.items() for tensor in value.tensor[:1]],
        [_tensor(tensor, tensor.name) for tensor in _results(node)],
        attributes,
        _plain(last.name),
        _location(last, path),
        [_ref_data(name, zeros, feeding, path) for name in dict.fromkeys(listed)],
        dynamic_cache,
    )


def _custom_node(model: Proto, path: Path) -> tuple[Proto, dict[str, Value]]:
    primitives = {REFERENCE + primitive.name: primitive for primitive in model.primitives}
    # Old files have no list of primitives: there a node holds its own type and attributes.
    typed = [(node, primitives.get(node.op_type, node)) for node in model.graph.node]
    computing = [(node, primitive) for node, primitive in typed if primitive.op_type not in _NOT_COMPUTING]
    kinds = [primitive.op_type for _, primitive in computing]
    next_step = "Give a bundle that ggmlc, or MindSpore Lite's converter for Ascend, wrote."
    if names.CUSTOM not in kinds:
        raise GgmlcError(f"{quoted(path.name)} has no Custom node, so it is not a bundle.", next_step)
    kinds.remove(names.CUSTOM)
    if kinds:
        raise GgmlcError(f"{quoted(path.name)} computes {quoted(kinds[0])} beside its Custom node.", next_step)
    node, primitive = computing[0]
    return node, {attribute.name: value_of(attribute) for attribute in primitive.attribute}


def _results(node: Proto) -> Iterator[Proto]:
    for attribute in node.attribute:
        if attribute.name == "shape":
            for result in attribute.values or [attribute]:
                yield from result.tensors


def _ref_data(name: str, zeros: Mapping[str, Tensor], feeding: Mapping[str, Proto], path: Path) -> RefData:
    if name in zeros:
        return RefData(zeros[name], None)
    if name not in feeding:
        raise DamagedArtifactError(f"The ref data {quoted(name)} is missing.")
    return RefData(_tensor(feeding[name], name), _location(feeding[name], path))


def _zero_ref_data(items: Value) -> dict[str, Tensor]:
    fault = "The zero-valued ref data are not in triples of name, type and shape."
    flat = _converted(items, list[Any], fault)
    triples = _converted([flat[i : i + 3] for i in range(0, len(flat), 3)], list[tuple[str, int, list[int]]], fault)
    return {name: _checked(name, _BY_TYPE_ID.get(type_id), shape) for name, type_id, shape in triples}


def _dynamic_cache(items: Value) -> DynamicCache | None:
    if items is None:
        return None
    fault = f"The attribute {names.DYNAMIC_CACHE} is not two flags and a layout, {' or '.join(names.LAYOUTS)}."
    settings = _pairs(items, str, fault)
    batch, sequence = (settings.get(name, "0") for name in DynamicCache._fields[:2])
    layout = settings.get("kv_cache_layout", names.LAYOUTS[0])
    if batch not in _FLAGS or sequence not in _FLAGS or layout not in names.LAYOUTS:
        raise DamagedArtifactError(fault)
    return DynamicCache(_FLAGS[batch], _FLAGS[sequence], layout)


def _unpacked(items: Value) -> dict[str, Value]:
    """`attr` holds further attributes, each as the bytes of a text."""
    packed = _pairs(items, list[Annotated[int, msgspec.Meta(ge=0, le=255)]], "The attribute attr is malformed.")
    return {name: bytes(numbers).decode(errors="replace") for name, numbers in packed.items()}


def _pairs(items: Value, value_type: Any, fault: str) -> dict[str, Any]:
    flat = _converted(items, list[Any], fault)
    return dict(_converted([flat[i : i + 2] for i in range(0, len(flat), 2)], list[tuple[str, value_type]], fault))


def _converted[T](value: object, expected: type[T], fault: str) -> T:
    try:
        return msgspec.convert(value, expected)
    except msgspec.ValidationError:
        raise DamagedArtifactError(fault) from None


def _tensor(described: Proto, name: str) -> Tensor:
    return _checked(name, _BY_DATA_TYPE.get(described.data_type), described.dims)


def _checked(name: str, element: str | None, shape: Sequence[int]) -> Tensor:
    if element is None or len(shape) > MAX_RANK:
        raise DamagedArtifactError(f"The tensor {quoted(name)} has an unknown type, or over {MAX_RANK} axes.")
    return Tensor(name, element, tuple(shape))


def _location(parameter: Proto, path: Path) -> Location:
    tensor, data = _tensor(parameter, _plain(parameter.name)), parameter.external_data
    file = _file_inside(path.parent, data.location) if data.location else path
    if min(tensor.shape, default=0) < 0 or data.length != tensor.size:
        raise DamagedArtifactError(f"{quoted(tensor.name)} has {data.length:,} bytes, which do not fit its shape.")
    if not 0 <= data.offset <= file.stat().st_size - data.length:
        raise DamagedArtifactError(f"{quoted(tensor.name)} lies beyond the end of {quoted(file.name)}.")
    return Location(data.location or path.name, data.offset, data.length)


def _file_inside(folder: Path, name: str) -> Path:
    """The file that a graph names, unless the name or a link leads out of the graph's folder."""
    plain = all(part not in ("", "..") for part in name.split("/")) and not set(name) & set("\\:\0")
    path = Path(os.path.realpath(folder / name)) if plain else None
    if path is None or not path.is_relative_to(folder.resolve()):
        raise DamagedArtifactError(f"The external-data path {quoted(name)} leaves the folder.")
    if not os.path.isfile(path):  # noqa: PTH113  (`Path.is_file` raises for a name that is too long)
        raise DamagedArtifactError(f"The data file {quoted(name)} is missing.")
    return path


def _plain(name: str) -> str:
    """A name without the graph's name as its prefix."""
    return name.split(":", 1)[-1]
