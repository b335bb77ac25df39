"""Damage that an artefact's checksums do not show."""

import re
import xml.etree.ElementTree as ET

import numpy as np

from tests.targets.onnx.helpers import reseal


def zero_scales(folder, pattern):
    """Silences the matrices of an OpenVINO artefact whose names match."""
    weights = np.memmap(folder / "openvino_model.bin", mode="r+")
    for layer in ET.parse(folder / "openvino_model.xml").iter("layer"):
        if re.fullmatch(rf"{pattern}\.weight/scales", layer.get("name")):
            offset, size = (int(layer.find("data").get(key)) for key in ("offset", "size"))
            weights[offset : offset + size] = 0
    weights.flush()
    reseal(folder)
