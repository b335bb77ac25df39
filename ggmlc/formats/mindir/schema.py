"""MindIR's protobuf messages, as far as a bundle needs them, and its encodings of types and values."""

from enum import IntEnum
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

type Proto = Any  # a message of the schema below
type Value = str | int | float | list["Value"] | None

_SCHEMA = {
    "Model": "1 ir_version string, 2 producer_name string, 5 model_version string, 6 doc_string string, "
    "7 graph Graph, 10 little_endian bool, 12 primitives Primitive*, 13 mind_ir_version int64",
    "Graph": "1 node Node*, 2 name string, 3 parameter Tensor*, 5 input ValueInfo*, 6 output ValueInfo*, "
    "8 attribute Attribute*",
    "Node": "1 input string*, 2 output string*, 3 name string, 4 op_type string, 5 attribute Attribute*, "
    "7 domain string",
    "Primitive": "1 name string, 2 op_type string, 3 attribute Attribute*, 5 prim_type int32",
    "ValueInfo": "1 name string, 2 tensor Tensor*, 4 denotation string, 5 attr_info Attribute",
    "Tensor": "1 dims int64*, 2 data_type int32, 7 name string, 9 raw_data bytes, 12 external_data ExternalData",
    "ExternalData": "1 location string, 2 offset int64, 3 length int64",
    "Attribute": "1 name string, 2 f float, 3 i int64, 5 s bytes, 8 floats float*, 10 ints int64*, "
    "11 strings bytes*, 12 tensors Tensor*, 16 type int32, 17 values Attribute*",
}
# The numbers of the fields that lead from the model to a parameter's bytes.
GRAPH_FIELD, PARAMETER_FIELD, RAW_DATA_FIELD = 7, 3, 9
REFERENCE = "REF::"  # a node's `op_type` is this, followed by the name of a primitive


def _message_classes() -> dict[str, Any]:
    field_types = descriptor_pb2.FieldDescriptorProto
    # This edition is proto2 on the wire, once numbers are unpacked, and also has the parser check that text is UTF-8.
    file = descriptor_pb2.FileDescriptorProto(name="mind_ir", syntax="editions", edition=descriptor_pb2.EDITION_2023)
    file.options.features.repeated_field_encoding = descriptor_pb2.FeatureSet.EXPANDED
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, name, spelled in map(str.split, fields.split(",")):
            field, kind = message.field.add(name=name, number=int(number)), spelled.rstrip("*")
            field.label = field_types.LABEL_OPTIONAL if kind == spelled else field_types.LABEL_REPEATED
            field.type = getattr(field_types, "TYPE_MESSAGE" if kind in _SCHEMA else f"TYPE_{kind.upper()}")
            if kind in _SCHEMA:
                field.type_name = f".{kind}"
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _message_classes()
ModelProto, TensorProto, AttributeProto = (_CLASSES[name] for name in ("Model", "Tensor", "Attribute"))


class Element(NamedTuple):
    """MindIR numbers its element types in two ways."""

    data_type: int  # in tensors
    type_id: int  # in `zero_val_ref_datas`
    size: int


ELEMENTS = {
    "float32": Element(1, 43, 4),
    "uint8": Element(2, 37, 1),
    "int8": Element(3, 32, 1),
    "uint16": Element(4, 38, 2),
    "int16": Element(5, 33, 2),
    "int32": Element(6, 34, 4),
    "int64": Element(7, 35, 8),
    "bool": Element(9, 30, 1),
    "float16": Element(10, 42, 2),
    "float64": Element(11, 44, 8),
    "uint32": Element(12, 39, 4),
    "uint64": Element(13, 40, 8),
    "bfloat16": Element(16, 45, 2),
}


class AttributeType(IntEnum):
    FLOAT = 1
    UINT8 = 2
    INT64 = 7
    STRING = 8
    BOOL = 9
    UINT64 = 13
    TENSORS = 19
    TUPLE = 20
    LIST = 21


class Unsigned(int):
    """A number that MindSpore reads as uint64. Others are int64, and the items of `bytes` are uint8."""


def attribute(name: str, value: object) -> Proto:
    match value:
        case str():
            return AttributeProto(name=name, type=AttributeType.STRING, s=value.encode())
        case int():
            return AttributeProto(name=name, type=_number_type(value), i=int(value))
    encoded = _item(value)
    encoded.name = name
    return encoded


def _item(value: object) -> Proto:
    """Inside a sequence, a scalar lies in the repeated field."""
    match value:
        case str():
            return AttributeProto(type=AttributeType.STRING, strings=[value.encode()])
        case int():
            return AttributeProto(type=_number_type(value), ints=[int(value)])
        case bytes():
            items = [AttributeProto(type=AttributeType.UINT8, ints=[byte]) for byte in value]
            return AttributeProto(type=AttributeType.TUPLE, values=items)
    assert isinstance(value, list | tuple)
    return AttributeProto(type=AttributeType.TUPLE, values=map(_item, value))


def _number_type(value: int) -> AttributeType:
    return {bool: AttributeType.BOOL, Unsigned: AttributeType.UINT64}.get(type(value), AttributeType.INT64)


def value_of(encoded: Proto) -> Value:
    """An attribute's value. None for a kind that a bundle does not use, such as a tensor or a graph."""
    if encoded.type in (AttributeType.TUPLE, AttributeType.LIST):
        return list(map(value_of, encoded.values))
    if encoded.type == AttributeType.STRING:
        return bytes(next(iter(encoded.strings), encoded.s)).decode(errors="replace")
    if encoded.type == AttributeType.FLOAT:
        return float(next(iter(encoded.floats), encoded.f))
    return int(next(iter(encoded.ints), encoded.i)) if encoded.ints or encoded.HasField("i") else None
