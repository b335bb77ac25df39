"""Draws the manual's charts from its tables. Needs matplotlib: `python -m benchmarks.chart`."""

import re
from functools import cache
from pathlib import Path

import matplotlib.pyplot as plt

import ggmlc
from benchmarks.inputs import model

DOCS = Path(__file__).parents[1] / "docs"
PEERS = ("GGUF frontend", "GGUF reader", "llama.cpp", "gguf-dump")
GREEN, RED, BLUE = "#2a7f62", "#b5533c", "#3d64a8"
MAKERS = {"ggmlc": (GREEN, "o"), "optimum-intel": (RED, "s"), "llama.cpp": (BLUE, "^")}
SHORTER = {
    " in groups of 64": ", groups of 64",
    " --calibration none": ", uncalibrated",
    " --group-size": ", groups of",
    "int4 per channel": "int4",
    "AWQ and scale estimation": "AWQ",
    "those and ": "",
}


def cells(page):
    for line in (DOCS / page).read_text(encoding="utf-8").splitlines():
        if line.startswith("|"):
            yield [cell.strip() for cell in line.replace("`", "").split("|")[1:-1]]


def ratios():
    work = ""
    for row in cells("performance.md"):
        if len(row) == 5 and re.fullmatch(r"[\d.]+x", row[4]):
            work = row[0] or work
            if any(peer in row[2] for peer in PEERS):
                yield f"{work}\nbeside {row[2]}", float(row[4][:-1])


def performance():
    labels, values = zip(*ratios(), strict=True)
    figure, axes = plt.subplots(figsize=(8, 0.42 * len(labels) + 0.6), layout="constrained")
    colours = [GREEN if ratio >= 1 else RED for ratio in values]
    bars = axes.barh(labels, [ratio - 1 for ratio in values], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in values], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.15, 40), xlabel="ggmlc's speed over the peer's")
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.invert_yaxis()
    return figure


@cache
def token_ms(kind, weights="exact", group_size=None):
    """For the 1B shape on Lunar Lake, by ggmlc's table of Intel's estimates."""
    report = ggmlc.inspect(model("1B", kind, 128_256), target="npu", context=1152, group_size=group_size)
    return next(mode for mode in report.target.modes if mode.weights == weights).estimated_token_ms["4000"]


def speed_of(maker, label):
    if maker == "llama.cpp":
        return token_ms(label)
    group = re.search(r"group\D+(\d+)", label)
    return token_ms("Q8_0", label[:4], group and int(group[1]))


def quantising():
    figure, panels = plt.subplots(1, 2, figsize=(10, 4.6), sharey=True, layout="constrained")
    for _, name, kl, size, *_ in (row for row in cells("quantising.md") if row[0] == "135M"):
        maker, label = name.split(" ", 1)
        places = speed_of(maker, label), float(size.removesuffix(" MB"))
        for long, short in SHORTER.items():
            label = label.replace(long, short)
        for axes, place in zip(panels, places, strict=True):
            axes.scatter(place, float(kl), color=MAKERS[maker][0], marker=MAKERS[maker][1], label=maker)
            lift = -9 if (maker == "ggmlc" and float(kl) > 0.4) or "GPTQ" in label else -3
            axes.annotate(label, (place, float(kl)), (6, lift), textcoords="offset points", color=MAKERS[maker][0])
    panels[0].set(yscale="log", ylabel="KL divergence of SmolLM2-135M from F16")
    panels[0].set(xlabel="Estimated ms for a token of a 1B model, on Lunar Lake's NPU")
    panels[1].set(xlabel="MB of SmolLM2-135M's weights")
    for axes in panels:
        axes.set_xlim(right=1.15 * axes.get_xlim()[1])
    handles = dict(zip(*reversed(panels[1].get_legend_handles_labels()), strict=True))
    panels[1].legend(handles.values(), handles, frameon=False)
    return figure


if __name__ == "__main__":
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "ggmlc", "font.size": 9}
    plt.rcParams |= {"axes.spines.top": False, "axes.spines.right": False}
    for draw in (performance, quantising):
        draw().savefig(DOCS / f"{draw.__name__}.svg", metadata={"Date": None, "Creator": None})
