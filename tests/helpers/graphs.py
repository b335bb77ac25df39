import numpy as np

from ggmlc.frontends.gguf.model_file import open_model
from ggmlc.frontends.models.decoder import trace
from ggmlc.ir.interpreter import first_feeds, interpret
from tests.helpers.cases import TOKENS


def traced(path, lora=None):
    return trace(open_model(path), lora=open_model(lora) if lora else None)


def interpreted(graph, tokens=TOKENS, **options):
    return interpret(graph, first_feeds(graph, np.array([tokens])), **options)["logits"][0]
