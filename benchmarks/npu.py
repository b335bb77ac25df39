"""Intel's estimates for the NPU. Its compiler runs under Wine, which `.ci/install-wine` sets up."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import ggmlc
from benchmarks.inputs import FOLDER, SHAPES, model
from ggmlc.passes import layout
from ggmlc.support.units import byte_size
from ggmlc.targets.npu.costs import PLATFORMS
from ggmlc.targets.npu.estimate import read_estimate
from tests.targets.npu.helpers import WINE_PYTHON

CHOSEN = os.environ.get("GGMLC_BENCHMARK_PLATFORMS", " ".join(PLATFORMS)).split()
SIZES = os.environ.get("GGMLC_BENCHMARK_SIZES", "1B 3B 8B").split()
PEER_PYTHON = os.environ.get("GGMLC_BENCHMARK_PEER", sys.executable)  # one that has optimum-intel
CONTENDERS = Path(__file__).with_name("contenders.py")
VOCABULARY = 128_256
LIMITS = {"context": 1152, "prompt_limit": 1024}


@contextmanager
def scratch():
    (folder := FOLDER / f"npu-{os.getpid()}").mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def under_wine(folder, *arguments):
    """The processor's seconds, and the peak memory of any process. Wine detaches them: their folder finds them."""
    seconds, peak = {}, 0
    with subprocess.Popen([WINE_PYTHON, *map(str, arguments)], cwd=folder, stdout=subprocess.DEVNULL) as wine:
        while wine.poll() is None:
            for process in psutil.process_iter(["name"]):
                with suppress(psutil.Error):
                    if process.info["name"] == "python.exe" and Path(process.cwd()) == folder:
                        seconds[process.pid] = sum(process.cpu_times()[:2])
                        peak = max(peak, process.memory_info().rss)
            time.sleep(0.5)
    if wine.returncode:
        raise RuntimeError(f"{arguments} failed")
    return sum(seconds.values()), peak


def builds(path, **options):
    """For each platform: the size of the weights, the estimate, and the time and memory that its blob took."""
    with scratch() as folder:
        artifact = ggmlc.compile(path, "npu", folder / "out", **options)
        for platform in CHOSEN:
            cost = under_wine(folder, "-m", "ggmlc", "compile", "out", "--target", "npu", "--platform", platform)
            (estimate,) = (each for each in ggmlc.inspect(artifact.path).estimates if each.platform == platform)
            yield artifact.manifest.files["openvino_model.bin"].size, estimate, *cost


def peer_builds(group):
    export = FOLDER / f"optimum-1B-{group}"
    if not export.exists():
        shape = json.dumps([*SHAPES["1B"][:6], VOCABULARY])
        subprocess.run(
            [PEER_PYTHON, "-P", CONTENDERS, "optimum_export", shape, str(group), export], check=True, stdout=sys.stderr
        )
    with scratch() as folder:
        for platform in CHOSEN:
            under_wine(folder, f"Z:{CONTENDERS}", "npu_blob", f"Z:{export}", platform, "peer.blob")
            yield (export / "openvino_model.bin").stat().st_size, read_estimate(folder / "peer.blob", 1024, 1024)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_speeds(label, results):
    sizes, estimates, *_ = zip(*results, strict=True)
    print_row(label, byte_size(sizes[0]), *(f"{each.token_ms:.1f}, {each.prompt_ms:,.0f}" for each in estimates))


def npu():
    print_header("Llama 3.2 1B's shape", "Weights", *(f"{platform}: token, prompt" for platform in CHOSEN))
    for weights in ("exact", "int8", "int4"):
        print_speeds(f"Q4_K_M, `{weights}`", builds(model("1B", "Q4_K_M", VOCABULARY), weights=weights, **LIMITS))
    for group, label in [(-1, "per channel"), (128, "in groups of 128")]:
        print_speeds(f"optimum-intel, int4 {label}", peer_builds(group))


def npu_sizes():
    print_header("Q4_K_M", "Weights", "Platform", "Token", "Prompt", "Build time", "Peak memory")
    for shape in SIZES:
        for size, estimate, seconds, peak in builds(model(shape, "Q4_K_M", VOCABULARY)):
            speeds = f"{estimate.token_ms:.0f} ms", f"{estimate.prompt_ms:,.0f} ms"
            print_row(shape, byte_size(size), estimate.platform, *speeds, f"{seconds:.0f} s", byte_size(peak))


def npu_chunks():
    print_header("`--prefill-chunk`", *(f"{platform}: short prompt, 1,024 tokens" for platform in CHOSEN))
    for chunk in (256, 512, 1024):
        estimates = (estimate for _, estimate, *_ in builds(model("1B", "Q4_K_M", VOCABULARY), prefill_chunk=chunk))
        print_row(chunk, *(f"{each.short_prompt_ms:,.0f}, {each.prompt_ms:,.0f}" for each in estimates))


def npu_experts():
    """Each row has the same weights for a token. They are int4, which the compiler's OpenVINO routes."""
    print_header("Model", "Weights", *(f"{platform}: token, prompt" for platform in CHOSEN))
    for shape, label in [("MoE", "4 of 64 experts"), ("MoE-4", "4 of 4 experts"), ("MoE-dense", "dense, as wide as 4")]:
        print_speeds(label, builds(model(shape, "Q4_0", 512), weights="int4", calibration="none", **LIMITS))


def npu_costs():
    """The table of ggmlc/targets/npu/costs.py, from a model of one layer with a tiny vocabulary."""
    width, _, heads, cached_heads, hidden, *_ = SHAPES["layer"]
    millions = (2 * width * (width + width // heads * cached_heads) + 3 * width * hidden) / 1e6

    def microseconds(kind, weights="exact", group=None, slots=1152):
        options = {"weights": weights, "context": slots, "prompt_limit": 128}
        options |= {} if weights == "exact" else {"group_size": group, "calibration": "none"}
        return [1000 * estimate.token_ms for _, estimate, *_ in builds(model("layer", kind, 512), **options)]

    layout.GROWTH_SHARE = 0  # so that each form stays as it is
    short, long = microseconds("F16"), microseconds("F16", slots=4 * 1152)
    attention = [(more - less) / 3 for less, more in zip(short, long, strict=True)]
    print("_ATTENTION =", tuple(round(each / (width * 1152 / 1e6), 1) for each in attention), flush=True)
    forms = {"f16": ["F16"], "i8/row": ["F16", "int8"], "i8/32": ["Q8_0"], "i8/16": ["Q6_K"]}
    forms |= {"i4/row": ["F16", "int4"], "i4/128": ["F16", "int4", 128], "i4/32": ["Q4_0"], "i4/16": ["Q3_K"]}
    for form, source in forms.items():
        totals = short if form == "f16" else microseconds(*source)
        rates = (round((total - other) / millions, 1) for total, other in zip(totals, attention, strict=True))
        print(f'"{form}": {tuple(rates)},', flush=True)


BENCHMARKS = [npu, npu_sizes, npu_chunks, npu_experts, npu_costs]
