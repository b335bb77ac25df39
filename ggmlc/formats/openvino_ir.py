"""Writes OpenVINO IR, version 11, without loading OpenVINO.

`openvino.save_model` needs every constant in memory. Here a constant is only an extent of a data file that is
streamed later. Ports carry no dimensions, because OpenVINO's reader infers them.

The XML is joined from escaped strings. ElementTree takes five times as long, which adds a sixth to a small conversion.
"""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ggmlc.artifact.datafile import DataFile, Extent

type Attribute = str | bool | int | float | Sequence[int] | Sequence[str]
type RuntimeInfo = Mapping[str, "Attribute | RuntimeInfo"]
type Dimensions = Sequence[int | None]  # None is open

# The spelling of an element type on a port, where it is not the element type in capitals.
_PRECISIONS = {"f32": "FP32", "f16": "FP16", "boolean": "BOOL"}


class Port(NamedTuple):
    """An output of a layer, with its OpenVINO element type."""

    layer: int
    number: int
    element: str


class _Layer(NamedTuple):
    name: str
    kind: str
    opset: str
    attributes: Mapping[str, Attribute]
    inputs: Sequence[Port]
    outputs: Sequence[Port]


def element_type(dtype: DTypeLike) -> str:
    dtype = np.dtype(dtype)
    return "boolean" if dtype.kind == "b" else f"{dtype.kind}{dtype.itemsize * 8}"


def shape_text(shape: Dimensions) -> str:
    return ",".join("?" if size is None else str(size) for size in shape)


class Network:
    def __init__(self, name: str, data: DataFile) -> None:
        self.name = name
        self.data = data
        self.runtime_info: dict[str, Attribute | RuntimeInfo] = {}
        self._layers: list[_Layer] = []
        self._tensor_names: dict[Port, list[str]] = {}
        self._extra_xml: dict[int, str] = {}
        self._constants: dict[tuple[Any, ...], Port] = {}

    def layer(
        self,
        kind: str,
        opset: str,
        inputs: Sequence[Port],
        elements: Sequence[str],
        attributes: Mapping[str, Attribute],
        name: str = "",
    ) -> list[Port]:
        """Add a layer that has one output for each of `elements`."""
        index = len(self._layers)
        outputs = [Port(index, len(inputs) + number, element) for number, element in enumerate(elements)]
        self._layers.append(_Layer(name or f"{kind}_{index}", kind, opset, attributes, inputs, outputs))
        return outputs

    def op(self, kind: str, opset: int, /, *inputs: Port, element: str = "", **attributes: Attribute) -> Port:
        """Add a standard op with one output, of its first input's element type unless told otherwise."""
        return self.layer(kind, f"opset{opset}", inputs, [element or inputs[0].element], attributes)[0]

    def convert(self, x: Port, element: str) -> Port:
        return x if x.element == element else self.op("Convert", 1, x, element=element, destination_type=element)

    def concat(self, axis: int, *parts: Port) -> Port:
        return self.op("Concat", 1, *parts, axis=axis)

    def parameter(self, name: str, element: str, shape: Dimensions) -> Port:
        attributes = {"shape": shape_text(shape), "element_type": element}
        return self.named(self.layer("Parameter", "opset1", [], [element], attributes, name)[0], name)

    def result(self, name: str, port: Port) -> None:
        self.layer("Result", "opset1", [self.named(port, name)], [], {}, f"{name}/result")

    def named(self, port: Port, name: str) -> Port:
        self._tensor_names.setdefault(port, []).append(name)
        return port

    def marked(self, port: Port, attribute: str) -> Port:
        """Give the port's layer one of OpenVINO's run-time attributes, such as `decompression`."""
        self._extra_xml[port.layer] = f'<rt_info><attribute name="{attribute}" version="0"/></rt_info>'
        return port

    def loop(
        self, count: Port, body: Network, inputs: Sequence[tuple[Port, Port, int | None]], back: Sequence[Port]
    ) -> list[Port]:
        """Run `body` `count` times. Its first parameter is the iteration and its first result the condition.

        Each input is a value, the body's parameter for it, and the axis to step along, if any. The body's other
        results go `back` to those parameters, and their last values are the outputs, the last result first.
        """
        sources = [count, self.constant(True), *(source for source, _, _ in inputs)]
        outputs = self.layer("Loop", "opset5", sources, [parameter.element for parameter in back[::-1]], {})
        condition, *results = (index for index, layer in enumerate(body._layers) if layer.kind == "Result")
        ports = "".join(
            f'<input external_port_id="{number}" internal_layer_id="{parameter.layer}"'
            + ("/>" if axis is None else f' axis="{axis}" start="0" end="-1" stride="1" part_size="1"/>')
            for number, (_, parameter, axis) in enumerate(inputs, 2)
        ) + "".join(
            f'<output external_port_id="{output.number}" internal_layer_id="{result}"/>'
            for output, result in zip(outputs, results[::-1], strict=True)
        )
        edges = "".join(
            f'<edge from-layer="{result}" to-layer="{parameter.layer}"/>'
            for result, parameter in zip(results, back, strict=True)
        )
        self._extra_xml[outputs[0].layer] = (
            f'<port_map>{ports}<input external_port_id="-1" internal_layer_id="0" purpose="current_iteration"/>'
            f'<output external_port_id="-1" internal_layer_id="{condition}" purpose="execution_condition"/></port_map>'
            f"<back_edges>{edges}</back_edges><body>\n{body._graph_xml()}</body>"
        )
        return outputs

    def stored(self, extent: Extent, element: str, shape: Sequence[int], name: str = "") -> Port:
        """A constant whose bytes have their place in the data file already."""
        attributes: dict[str, Attribute] = {"element_type": element, "shape": shape, **extent._asdict()}
        return self.layer("Const", "opset1", [], [element], attributes, name)[0]

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Port:
        """A constant that is held in memory. Equal ones are one layer, so that no two layers share an offset."""
        array = np.asarray(value, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.stored(self.data.place_bytes(key[2]), element_type(array.dtype), array.shape)
        return self._constants[key]

    def xml(self) -> bytes:
        return (
            f'<?xml version="1.0"?>\n<net name="{escape(self.name)}" version="11">\n{self._graph_xml()}'
            f"<rt_info>\n{_runtime_info_xml(self.runtime_info)}</rt_info>\n</net>\n"
        ).encode()

    def _graph_xml(self) -> str:
        layers = "".join(self._layer_xml(index, layer) for index, layer in enumerate(self._layers))
        edges = "".join(
            f'<edge from-layer="{source.layer}" from-port="{source.number}" to-layer="{index}" to-port="{number}"/>\n'
            for index, layer in enumerate(self._layers)
            for number, source in enumerate(layer.inputs)
        )
        return f"<layers>\n{layers}</layers>\n<edges>\n{edges}</edges>\n"

    def _layer_xml(self, index: int, layer: _Layer) -> str:
        data = "".join(f' {key}="{_attribute_text(value)}"' for key, value in layer.attributes.items())
        inputs = "".join(f'<port id="{number}"/>' for number in range(len(layer.inputs)))
        outputs = "".join(map(self._output_xml, layer.outputs))
        return (
            f'<layer id="{index}" name="{escape(layer.name)}" type="{layer.kind}" version="{layer.opset}">'
            f"<data{data}/><input>{inputs}</input><output>{outputs}</output>{self._extra_xml.get(index, '')}</layer>\n"
        )

    def _output_xml(self, port: Port) -> str:
        names = f' names="{_attribute_text(self._tensor_names[port])}"' if port in self._tensor_names else ""
        return f'<port id="{port.number}" precision="{_PRECISIONS.get(port.element) or port.element.upper()}"{names}/>'


def _attribute_text(value: Attribute) -> str:
    if isinstance(value, str):
        # An XML parser turns bare line ends and tabs in an attribute into spaces.
        return escape(value).replace("\n", "&#10;").replace("\r", "&#13;").replace("\t", "&#9;")
    if isinstance(value, int | float):
        return str(value).lower()
    return ",".join(map(_attribute_text, value))


def _runtime_info_xml(info: RuntimeInfo) -> str:
    return "".join(
        f"<{key}>\n{_runtime_info_xml(value)}</{key}>\n"
        if isinstance(value, Mapping)
        else f'<{key} value="{_attribute_text(value)}"/>\n'
        for key, value in info.items()
    )
