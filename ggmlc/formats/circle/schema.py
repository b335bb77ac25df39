"""Samsung's generated bindings, which keep each class in a module of the same name."""

from typing import Any

from circle_schema.v0_10 import circle

__all__ = ["IDENTIFIER", "Operator", "Type", "circle", "table"]

IDENTIFIER = b"CIR0"
Operator = circle.BuiltinOperator.BuiltinOperator
Type = circle.TensorType.TensorType


def table(kind: str, /, **fields: object) -> Any:
    """An object that packs into the schema's table of this name."""
    made = getattr(getattr(circle, kind), f"{kind}T")()
    for name, value in fields.items():
        getattr(made, name)  # a misspelt field would be dropped in silence
        setattr(made, name, value)
    return made
