import numpy as np

from ggmlc.frontends.gguf.model_file import open_model
from ggmlc.frontends.tracing import read_config, trace
from ggmlc.ir.interpreter import first_feeds, interpret
from ggmlc.ir.program import MAIN, Program, Task
from ggmlc.passes import run_passes
from tests.helpers.cases import TOKENS


def traced(path, lora=None):
    config = read_config(file := open_model(path))
    return trace(file, config, config.trained_context, open_model(lora) if lora else None).program.main


def program_of(graph):
    return Program(Task.GENERATE, {MAIN: graph})


def after(graph, *passes):
    return run_passes(program_of(graph), passes).main


def interpreted(graph, tokens=TOKENS, **options):
    return interpret(graph, first_feeds(graph, np.array([tokens])), **options)["logits"][0]
