"""Generates the inputs, races the contenders and prints Markdown rows. Linux only; run it on an idle machine."""

import argparse
import compileall
import os
import shutil
import sys
from functools import cache
from pathlib import Path

import ggmlc
from benchmarks import lossy, npu
from benchmarks.families import FAMILIES, family
from benchmarks.inputs import FOLDER, adapter, model
from benchmarks.process import GGMLC
from benchmarks.race import OUT, ROUNDS, contender, race, rates
from examples.smollm2 import write_gguf
from ggmlc.driver import samples
from ggmlc.support.units import byte_size
from tests.helpers.cases import KINDS
from tests.helpers.tiny import NewType
from tests.helpers.tools import converted

ARTEFACTS = FOLDER / "artefacts"


def command(*arguments):
    return [[*GGMLC, *arguments]]


def export(path, *options):
    return command("export-ir", path, "-o", OUT, *options)


@cache
def compiled(path):
    return ggmlc.compile(path, "cpu", ARTEFACTS / path.stem, force=True).path


def row(work, ours, beside="", theirs="", ratio=None):
    print(f"| {work} | {ours} | {beside} | {theirs} | {f'{ratio:.2f}x' if ratio else ''} |", flush=True)


def cost(result):
    return f"{result.seconds:.2f} s, {byte_size(result.peak)}"


def time_row(work, ours, beside, theirs):
    row(work, cost(ours), beside, cost(theirs), theirs.seconds / ours.seconds)


def rate_row(work, ours, beside, theirs):
    row(work, f"{ours:.1f} tokens/s", beside, f"{theirs:.1f} tokens/s", ours / theirs)


def convert():
    """OpenVINO 2026.4's frontend is several times faster than 2026.5's on Q4_K. A Python that has it can be named."""
    python = os.environ.get("GGMLC_BENCHMARK_FRONTEND", sys.executable)
    for shape, kind, rounds in [("7B", "Q4_K_M", ROUNDS), ("1B", "Q4_0", 3 * ROUNDS)]:
        path = model(shape, kind)
        peers = contender("frontend", path, OUT, python=python), [["cp", path, OUT]]
        ours, peer, copy = race(export(path), *peers, rounds=rounds)
        time_row(f"`export-ir`, {shape} {kind}", ours, "OpenVINO's GGUF frontend", peer)
        time_row("", ours, "`cp`", copy)


def writing_row(work, ours, beside, theirs):
    own, usual = ours.rate / 1e9, theirs.rate / 1e9
    row(work, f"{own:.2f} GB/s, {byte_size(ours.peak)}", beside, f"{usual:.2f} GB/s", own / usual)


def targets():
    """Without the vendors' compilers."""
    for shape, names, rounds in [("1B", ["gpu", "npu", "ascend", "qnn", "circle"], 7), ("7B", ["qnn", "circle"], 3)]:
        path = model(shape, "Q4_K_M")
        each = (
            contender("qnn_sources", path, OUT) if name == "qnn" else command("compile", path, "-t", name, "-o", OUT)
            for name in names
        )
        base, *results = race(export(path), *each, rounds=rounds, warm_up=False)
        for name, result in zip(names, results, strict=True):
            writing_row(f"`compile --target {name}`, {shape} Q4_K_M", result, "`export-ir`", base)


def architectures():
    base, *others = race(*(export(family(name)) for name in FAMILIES), rounds=3)
    for name, result in zip(list(FAMILIES)[1:], others, strict=True):
        writing_row(f"`export-ir`, {name}", result, "llama", base)
    for name in FAMILIES:
        ours, theirs = rates(16, 3, f"genai={compiled(family(name))}", f"llama.cpp={family(name)}")
        rate_row(f"decode, {name}", ours[1], "llama.cpp", theirs[1])


def verification():
    row("`verify`, 7B Q4_K_M", cost(*race(command("verify", compiled(model("7B", "Q4_K_M"))), rounds=1, warm_up=False)))


def types():
    results = {}
    for kind in [*KINDS, *NewType]:
        path = model("1B", kind.name)
        ours, base = race(export(path), export(model("1B", "Q4_K")), rounds=3, warm_up=False)
        results[kind.name] = ours, base
        print(f"{kind.name}: {ours.rate / 1e9:.2f} GB/s, {cost(ours)}", file=sys.stderr)
        if kind.name not in ("Q4_0", "Q4_K"):
            path.unlink()
    slowest = min(results, key=lambda name: results[name][0].rate / results[name][1].rate)
    writing_row(f"`export-ir`, 1B, the slowest type: {slowest}", results[slowest][0], "Q4_K", results[slowest][1])


def vocabulary():
    path = model("1B", "Q4_K", 260_000)
    ours, base, alone = race(export(path), export(model("1B", "Q4_K")), contender("tokenizer", path, OUT))
    writing_row("`export-ir`, 1B, 260,000 tokens", ours, "49,152 tokens", base)
    row("its tokenizer alone", cost(alone))


def large():
    path = model("30B", "Q4_K_M")
    ours, base = race(export(path), export(model("7B", "Q4_K_M")), rounds=2, warm_up=False)
    writing_row("`export-ir`, 30B Q4_K_M", ours, "7B", base)
    path.unlink()


def first_token():
    path = model("1B", "Q4_0")
    both = command("compile", path, "-t", "cpu", "-o", OUT) + command("run", OUT, "-p", "Hello", "--max-tokens", 1)
    ours, peer = race(both, contender("genai_first_token", path))
    time_row("`compile` and `run` to the first token, 1B Q4_0", ours, "GenAI's GGUF reader", peer)


def _generation(kind, length, rounds):
    path = model("1B", kind)
    ours, reader, llama = rates(length, rounds, f"genai={compiled(path)}", f"genai={path}", f"llama.cpp={path}")
    for phase, name in [(1, "decode"), (0, "prefill")]:
        rate_row(f"{name}, 1B {kind}, {length:,} tokens of prompt", ours[phase], "GenAI's GGUF reader", reader[phase])
        rate_row("", ours[phase], "llama.cpp", llama[phase])


def decode():
    for kind in ("Q4_0", "Q4_K_M"):
        _generation(kind, 128, 15)


def long_context():
    _generation("Q4_0", 4000, 1)


def run():
    folder = compiled(model("1B", "Q4_0"))
    ours, direct = race(
        contender("ggmlc_text", folder, "Hello", 64), contender("genai_text", folder, "Hello", 64), warm_up=False
    )
    rate_row("`run`, 1B Q4_0", ours.figures[1], "GenAI on the same folder", direct.figures[1])


def start_up():
    path = model("300M", "Q4_0", 150_000)
    ours, peer = race(command("inspect", path), [[Path(sys.executable).with_name("gguf-dump"), path]], rounds=3)
    time_row("`inspect`, 150,000 tokens", ours, "`gguf-dump`", peer)
    ours, peer = race(command("--help"), contender("bare_typer", "--help"), rounds=21)
    time_row("`--help`", ours, "a bare typer program", peer)


def experts():
    few, many = (compiled(model("MoE", "Q4_0", used_experts=used)) for used in (4, 32))
    ours, other = rates(16, 5, f"genai={few}", f"genai={many}")
    rate_row("decode, 4 of 64 experts", ours[1], "32 of 64", other[1])
    row("`export-ir`, 64 experts, 2.6B Q4_0", cost(*race(export(model("MoE", "Q4_0")), rounds=3)))


def features():
    path = model("1B", "Q4_0")
    works = {
        "`verify`": command("verify", compiled(path)),
        **{
            f"`export-ir --weights {mode} --calibration none`": export(path, "--weights", mode, "--calibration", "none")
            for mode in ("int8", "int4")
        },
        "`export-ir --lora`, rank 16": export(path, "--lora", adapter("1B")),
    }
    for work, result in zip(works, race(*works.values(), rounds=3, warm_up=False), strict=True):
        row(f"{work}, 1B Q4_0", cost(result))


def loading():
    for weights in ("exact", "int8"):
        options = {"weights": weights, "calibration": None if weights == "exact" else "none", "force": True}
        folder = ggmlc.compile(model("1B", "Q4_0"), "cpu", ARTEFACTS / "loading", **options).path
        store = ARTEFACTS / f"cache-{weights}"
        plain, cached = race(contender("load", folder), contender("load", folder, store))
        size = byte_size(sum(path.stat().st_size for path in store.iterdir()))
        seconds, cached_seconds = plain.figures[0], cached.figures[0]
        row(
            f"loading to the first token, 1B {weights}",
            f"{seconds:.2f} s",
            f"from a weightless cache of {size}",
            f"{cached_seconds:.2f} s",
            cached_seconds / seconds,
        )


def speculation():
    paths = {size: FOLDER / f"smollm2-{size}-{kind}.gguf" for size, kind in [("360M", "Q8_0"), ("135M", "Q4_0")]}
    for size, path in paths.items():
        if not path.exists():
            write_gguf(path, size, path.stem[-4:])
    main, draft = map(compiled, paths.values())
    tasks = {
        "editing a text": f"Correct the spelling of this text and write it out again:\n\n{samples.VERIFICATION}",
        "an open question": "Explain in detail why the sky is blue.",
    }
    for task, prompt in tasks.items():
        plain, *guessed = race(
            *(contender("ggmlc_text", main, prompt, 128, *how) for how in ([], ["lookup"], [draft])),
            rounds=3,
            warm_up=False,
        )
        for flag, result in zip(("--prompt-lookup", "--draft"), guessed, strict=True):
            same = "the same text" if result.text == plain.text else "another text"
            rate_row(
                f"`run {flag}`, SmolLM2-360M, {task}", result.figures[1], f"plain `run` ({same})", plain.figures[1]
            )


def embedding():
    for kind in ("f16", "q8_0"):
        path = converted("sentence-transformers/all-MiniLM-L6-v2", kind)
        for words in (16, 250):
            pair = contender("ggmlc_embed", compiled(path), words), contender("llama_cpp_embed", path, words)
            ours, theirs = (result.figures[1] for result in race(*pair, rounds=3, warm_up=False))
            work = f"`embed`, all-MiniLM-L6-v2 {kind.upper()}, texts of about {words} words"
            row(work, f"{ours:.1f} texts/s", "llama.cpp", f"{theirs:.1f} texts/s", ours / theirs)


def serving():
    write_gguf(path := FOLDER / "smollm2-135M-Q8_0.gguf", "135M", "Q8_0")
    pair = (contender("ggmlc_answers", compiled(path), way) for way in ("serve", "generate"))
    served, direct = (result.figures[1] for result in race(*pair, rounds=5, warm_up=False))
    rate_row("`serve`, streaming, SmolLM2-135M", served, "`generate`", direct)


BENCHMARKS = [
    convert,
    targets,
    architectures,
    verification,
    types,
    vocabulary,
    large,
    first_token,
    decode,
    long_context,
    run,
    start_up,
    experts,
    features,
    loading,
    speculation,
    embedding,
    serving,
]

if __name__ == "__main__":
    named = {benchmark.__name__: benchmark for benchmark in BENCHMARKS + npu.BENCHMARKS + lossy.BENCHMARKS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(named)}; by default those of one table")
    compileall.compile_dir(Path(ggmlc.__file__).parent, quiet=1)  # as pip does for the peers
    chosen = [named[name] for name in parser.parse_args().names] or BENCHMARKS
    if chosen[0] in BENCHMARKS:  # each of the others prints a table of its own
        print("| Work | ggmlc | Beside | Its figure | Speed ratio |\n|---|---|---|---|---|")
    try:
        for benchmark in chosen:
            benchmark()
    finally:
        shutil.rmtree(ARTEFACTS, ignore_errors=True)
