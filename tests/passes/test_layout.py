"""The choice of layouts, and the NPU's offer."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggmlc
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.types import TensorType
from ggmlc.passes import layout
from ggmlc.passes.layout import Layout, Use, choose_layouts
from ggmlc.targets.npu.weights import npu_layouts
from ggmlc.weights.views import Dense
from tests.helpers import cases
from tests.helpers.graphs import program_of, traced
from tests.helpers.tiny import Tensor, Type, decoder


def stack(layers, places):
    """Layers of `places` square products each. A weight's name is its place."""
    x, ends = ops.Input("x", TensorType((1, 4))), []
    for _ in range(layers):
        for place in range(places):
            x = ops.Linear(x, Dense(str(place), 4, 4, None))
        ends.append(x)
    return program_of(Graph({"y": x}, layers=tuple(ends)))


def chosen_places(offers, layers=3):
    """`offers` has, for each place: the compact size, the wide size, and the time that the wide layout saves."""

    def offer(weight, use):
        compact, wide, saving = offers[int(weight.name)]
        return [Layout(weight, "compact", compact, saving), Layout(weight, "wide", wide, 0)]

    layouts = choose_layouts(stack(layers, len(offers)), offer)
    return Counter(int(weight.name) for weight, each in layouts.items() if each.form == "wide")


def test_the_greatest_gain_for_each_byte_comes_first_and_what_no_longer_fits_is_passed_over():
    assert chosen_places([(100, 190, 5.0), (100, 180, 9.0), (100, 130, 1.0)]) == {1: 3, 2: 3}


def test_a_large_model_grows_by_at_most_one_and_a_half_gigabytes():
    assert chosen_places([(4e9, 4.4e9, 2.0), (4e9, 4.4e9, 1.0)]) == {0: 3}


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 99), st.floats(-1, 1)), min_size=1, max_size=6))
def test_layers_stay_alike_and_within_the_room_and_nothing_grows_for_no_gain(drawn):
    widened = chosen_places([(size, size + more, saving) for size, more, saving in drawn])
    assert set(widened.values()) <= {3}
    assert sum(drawn[place][1] for place in widened) <= 0.4 * sum(size for size, _, _ in drawn)
    assert all(drawn[place][2] > 0 for place in widened)


@pytest.mark.parametrize("name", [kind.name for kind in cases.KINDS])
def test_the_npu_is_offered_float16_for_slow_forms_and_with_the_same_values(case_file, name):
    weight = next(node.weight for node in traced(case_file(name)).nodes if isinstance(node, ops.Linear))
    compact, *faster = npu_layouts(weight, Use.PRODUCT, list)
    assert bool(faster) == (name not in ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q4_K", "TQ1_0", "TQ2_0"))
    for each in faster:
        assert (each.form, each.lossy) == ("f16", False) and each.cost < compact.cost
        assert np.array_equal(each.weight.floats(0, 8), weight.floats(0, 8).astype(np.float16))


def test_inspect_and_the_summary_show_what_is_written(tmp_path, monkeypatch):
    model = decoder("llama", width=512, hidden=2048, layers=2).quantized(Type.Q4_K)
    path = model.with_tensors({"blk.*.attn_v.weight": Tensor((256, 512), kind=Type.Q6_K)}).write(tmp_path / "m.gguf")
    modes = {mode.weights: mode for mode in ggmlc.inspect(path, target="npu", context=64).target.modes}
    options = {mode: {"weights": mode, "calibration": None if mode == "exact" else "none"} for mode in modes}
    artifacts = {mode: ggmlc.compile(path, "npu", tmp_path / mode, context=64, **options[mode]) for mode in modes}
    for name, mode in modes.items():
        manifest = artifacts[name].manifest
        assert (mode.size, mode.exact) == (manifest.files["openvino_model.bin"].size, manifest.weights.exact)
        assert mode.memory == mode.size + 64 * 2 * 2 * 256 * 2
    assert artifacts["exact"].manifest.weights.summary == "exact (i4/32+offset, f16)"
    assert modes["int8"].estimated_token_ms["4000"] < modes["exact"].estimated_token_ms["4000"] / 2
    assert "times as fast with --weights int8" in artifacts["exact"].notes[-1]
    assert not any("times as fast" in note for note in artifacts["int8"].notes)
    monkeypatch.setattr(layout, "GROWTH_SHARE", 0)
    assert ggmlc.inspect(path, target="npu", context=64).target.size < modes["exact"].size


def test_no_other_mode_is_advised_where_it_gains_little(case_file, tmp_path):
    assert not any("--weights" in note for note in ggmlc.compile(case_file("llama"), "npu", tmp_path / "out").notes)
