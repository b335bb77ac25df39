"""Protobuf's wire format, for messages that are too large or too many to go through its library."""

VARINT, DELIMITED, FIXED32 = 0, 2, 5  # wire types


def key(field: int, wire_type: int) -> int:
    return field << 3 | wire_type


def varint(number: int) -> bytes:
    digits = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]])


def number_field(field: int, number: int) -> bytes:
    return varint(key(field, VARINT)) + varint(number)


def field_head(field: int, length: int) -> bytes:
    """What comes before the `length` bytes of a text or of a nested message."""
    return varint(key(field, DELIMITED)) + varint(length)


def bytes_field(field: int, content: bytes) -> bytes:
    return field_head(field, len(content)) + content
