"""A trained model that reads pictures, from llama.cpp's converter."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import ggmlc
from ggmlc.support.openvino_library import genai, ov
from tests.helpers.tools import converted, needs_llama_source

pytestmark = [pytest.mark.slow, needs_llama_source]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def drawing(shape, colour):
    image = Image.new("RGB", (400, 400), "white")
    getattr(ImageDraw.Draw(image), shape)((80, 80, 320, 320), colour)
    return image


def test_it_describes_a_picture(tmp_path):
    artifact = ggmlc.compile(converted(SMOLVLM), "cpu", tmp_path / "out", mmproj=converted(SMOLVLM, "f16", "--mmproj"))
    model, pipeline = ggmlc.load(artifact), genai.VLMPipeline(artifact.path, "CPU")
    for shape, colour, word in ("ellipse", "red", "circle"), ("rectangle", "blue", "square"):
        image = drawing(shape, colour)
        for question, expected in ("What shape is this?", word), ("What colour is the shape?", colour):
            assert expected in str(model.generate(question, images=[image], max_tokens=20)).lower()
    tensor = ov.Tensor(np.array(image)[None])
    assert colour in pipeline.generate(question, images=[tensor], max_new_tokens=20).texts[0].lower()
    assert ggmlc.verify(artifact.path).verdict == "match"
