"""The error of lossy weights on SmolLM2, beside optimum-intel's and llama.cpp's. llama.cpp gives the reference."""

import heapq
import inspect
import os
import pydoc_data.topics
import statistics
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np

import ggmlc
from benchmarks.inputs import FOLDER, model
from benchmarks.npu import CONTENDERS, PEER_PYTHON, print_header, print_row, scratch
from benchmarks.process import GGMLC, run
from benchmarks.race import rates
from examples.smollm2 import write_gguf
from ggmlc.support.openvino_library import ov
from ggmlc.support.units import byte_size
from ggmlc.targets.openvino.session import PRECISE_CPU, OpenVinoRunner
from tests.helpers.smollm2 import kl

SIZES = os.environ.get("GGMLC_BENCHMARK_SMOLLM2", "135M 360M 1.7B").split()
TOKENS = 384  # of each text
# An essay, a manual, a licence and code. None was written for ggmlc, or used to tune it.
TEXTS = [
    heapq.__about__,
    pydoc_data.topics.topics["objects"],
    (Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8")[3000:],
    inspect.getsource(statistics.NormalDist),
]
OURS = {
    "`int4`": ["--weights", "int4"],
    "`int4 --group-size 128`": ["--weights", "int4", "--group-size", "128"],
    "`int4 --calibration none`": ["--weights", "int4", "--calibration", "none"],
    "`int8`": ["--weights", "int8"],
    "`int8 --calibration none`": ["--weights", "int8", "--calibration", "none"],
}
PEERS = {
    "per channel": (-1, "plain"),
    "per channel, AWQ and scale estimation": (-1, "awq"),
    "per channel, those and GPTQ": (-1, "gptq"),
    "in groups of 64, AWQ and scale estimation": (64, "awq"),
}


def source(size):
    if not (path := FOLDER / f"smollm2-{size}-F16.gguf").exists():
        write_gguf(path, size, "F16")
    return path


@cache
def reference(size):
    """Each text's tokens, and the logits of the F16 file."""
    from llama_cpp import Llama

    llama, results = Llama(str(source(size)), n_ctx=TOKENS, logits_all=True, verbose=False), []
    for text in TEXTS:
        llama.reset()
        llama.eval(tokens := llama.tokenize(text.encode())[:TOKENS])
        results.append((tokens, llama.scores[: len(tokens)].copy()))
    return results


def report(size, label, folder, cost=None):
    runner, errors = OpenVinoRunner(ov.Core().compile_model(folder / "openvino_model.xml", "CPU", PRECISE_CPU)), []
    for tokens, expected in reference(size):
        runner.rewind(0)
        errors.append(kl(expected, runner.feed(tokens)))
    costs = (f"{cost.seconds:,.0f} s", byte_size(cost.peak)) if cost else ("", "")
    print_row(size, label, f"{np.mean(errors):.3g}", byte_size((folder / "openvino_model.bin").stat().st_size), *costs)


def ours(size, label, folder):
    cost = run(*GGMLC, "compile", source(size), "--target", "npu", "-o", folder, "--force", *OURS[label])
    report(size, f"ggmlc {label}", folder, cost)


def peer(size, label, folder):
    name, texts = f"HuggingFaceTB/SmolLM2-{size}-Instruct", files("ggmlc.driver.calibration") / "default.toml"
    cost = run(PEER_PYTHON, "-P", CONTENDERS, "optimum_quantise", name, *PEERS[label], texts, folder)
    report(size, f"optimum-intel int4 {label}", folder, cost)


def lossy():
    """Every contender for the smallest model. For the others, the layout with a scale for each row."""
    from tests.helpers import llama

    print_header("SmolLM2", "Weights", "KL divergence", "Size", "Time", "Peak memory")
    for size in SIZES:
        everything = size == "135M"
        with scratch() as folder:
            for label in list(OURS)[: None if everything else 1]:
                ours(size, label, folder / "ours")
            for label in list(PEERS)[: None if everything else 2]:
                peer(size, label, folder / "peer")
            for kind in ("Q4_0", "Q4_K_M", "Q8_0") if everything else ():
                quantised = llama.quantize(source(size), folder / "model.gguf", kind)
                report(size, f"llama.cpp {kind}", ggmlc.compile(quantised, "cpu", folder / "exact", force=True).path)


def lossy_speed():
    """What calibration costs for the 1B shape, and how fast its result decodes on the CPU."""
    with scratch() as folder:
        cost = run(*GGMLC, "compile", model("1B", "Q8_0"), "--target", "cpu", "-o", folder / "out", "--weights", "int4")
        print(f"Compiled in {cost.seconds:,.0f} s and {byte_size(cost.peak)}.", flush=True)
        own, reader = rates(128, 5, f"genai={folder / 'out'}", f"genai={model('1B', 'Q4_0')}")
        print(f"It decodes {own[1]:.1f} tokens/s, and GenAI's reader {reader[1]:.1f} from Q4_0.")


BENCHMARKS = [lossy, lossy_speed]
