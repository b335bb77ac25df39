from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggmlc.artifact.datafile import DataFile, write_files
from ggmlc.support.errors import DamagedModelError
from ggmlc.weights.form import Element, Form, Part
from ggmlc.weights.formats import FORMATS
from ggmlc.weights.loss import relative_error
from ggmlc.weights.quantizer import Requantized, best_scales
from ggmlc.weights.views import Offsets, Stacked, Widened, WithoutOffsets, as_floats
from ggmlc.weights.weight import StoredWeight
from tests.helpers.cases import KINDS
from tests.helpers.tiny import NewType, Tensor, Type, seeded

# These keep the file's own scales, or powers of two of them, so nothing is rounded.
BIT_EXACT = {"F32", "F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"}


def stored(kind, rows=24, columns=512, blocks=None):
    if blocks is None:
        blocks = Tensor((rows, columns), kind=kind).data(kind.name).view(np.uint8)
    weight = StoredWeight("w", rows, columns, FORMATS[kind], lambda start, stop: blocks[start:stop].copy())
    return weight, gguf.dequantize(blocks, kind)


def whole(weight):
    return weight.floats(0, weight.rows)


def test_every_type_that_gguf_can_dequantise_has_a_format_of_the_same_size():
    assert set(FORMATS) == {*KINDS, *NewType}
    for kind in [*KINDS, *NewType]:
        format = FORMATS[kind]
        assert (format.name, format.block_elements, format.block_size) == (kind.name, *gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_decoder_equals_gguf(kind):
    weight, expected = stored(kind)
    if kind.name in BIT_EXACT:
        np.testing.assert_array_equal(whole(weight), expected)
        return
    rows = weight.read(0, weight.rows)
    products = rows.values(Part.CODES) * rows.values(Part.SCALES).repeat(weight.form.group, 1)
    offsets = abs(rows.values(Part.OFFSETS)).repeat(weight.form.group, 1) if weight.form.has_offsets else 0
    # Half a unit in the last place of float16: relative for a normal scale, absolute for a subnormal one.
    rounding = (abs(products) + offsets) * 2.0**-11 + (abs(rows.values(Part.CODES)) + 1.0) * 2.0**-25
    assert (abs(whole(weight) - expected) <= 1.001 * rounding).all()


def test_mxfp4_keeps_scales_beyond_float16():
    blocks = seeded("wide").randint(0, 256, (6, 17), np.uint8)
    blocks[:, 0] = [1, 2, 90, 127, 170, 250]
    weight, expected = stored(Type.MXFP4, 6, 32, blocks)
    np.testing.assert_array_equal(whole(weight), expected)


@pytest.mark.parametrize("kind", [Type.F16, Type.Q4_0, Type.Q4_K, Type.IQ2_XS, Type.MXFP4])
def test_a_number_that_is_not_finite_names_its_tensor(kind):
    weight, _ = stored(kind)
    blocks = weight.blocks(0, weight.rows)
    blocks[5, :2] = 0xFF
    with np.errstate(all="ignore"), pytest.raises(DamagedModelError, match=r"'w' has .*NaN"):
        whole(stored(kind, blocks=blocks)[0])


@given(st.permutations(range(24)), st.integers(0, 23), st.integers(1, 24))
def test_row_views_give_the_same_rows_in_any_range(order, start, count):
    weight, expected = stored(Type.Q4_0)
    view = Stacked([weight.selected("shuffled", np.array(order)), weight])
    np.testing.assert_array_equal(
        view.floats(start, start + count), np.r_[expected[order], expected][start : start + count]
    )


@pytest.mark.parametrize(
    ("kind", "code"),
    [(Type.Q2_K, Element.I4), (Type.Q4_0, Element.I8), (Type.MXFP4, Element.I8), (Type.NVFP4, Element.I8)],
)
def test_widening_changes_no_value(kind, code):
    weight, _ = stored(kind)
    np.testing.assert_array_equal(whole(Widened(weight, code)), whole(weight))


def test_a_weight_is_its_symmetric_half_plus_its_offsets():
    weight, _ = stored(Type.Q4_K)
    np.testing.assert_array_equal(whole(WithoutOffsets(weight)) + whole(Offsets(weight)).repeat(32, 1), whole(weight))


def test_the_data_file_holds_each_plane_once_and_its_checksum_notices_any_change(tmp_path):
    weight, _ = stored(Type.Q4_K, rows=9000)
    data, path = DataFile(), tmp_path / "data"
    literal = data.place_bytes(b"abc")
    extents = {part: data.place(weight.plane(part)) for part in Part}
    assert data.place(Offsets(weight).plane(Part.CODES)) == extents[Part.OFFSETS]
    advanced = []
    checksum = data.write(path, advanced.append)
    content = path.read_bytes()
    assert len(list(weight.pieces())) > 1
    assert len(content) == data.size == sum(advanced)
    assert content[literal.offset :][:3] == b"abc"
    for part, (offset, size) in extents.items():
        assert offset % 64 == 0
        assert content[offset : offset + size] == weight.read(0, weight.rows).parts[part].tobytes()
    with ThreadPoolExecutor() as pool:
        assert checksum.matches(path, pool)
        for place in (0, 10, len(content) // 2, len(content) - 1):
            path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
            assert not checksum.matches(path, pool)


def test_files_that_hold_views_of_a_weight_read_it_once_and_are_closed_as_they_fill(tmp_path, monkeypatch):
    base, _ = stored(Type.Q4_K, rows=9000)
    read, opened, most_open = [], [], []
    counted = replace(base, blocks=lambda start, stop: read.append(stop - start) or base.blocks(start, stop))
    views = [Widened(WithoutOffsets(counted), Element.I8), as_floats(Offsets(counted), Element.F32)]
    views += [stored(Type.Q4_0)[0] for _ in range(100)]
    files = {tmp_path / str(index): DataFile(alignment=1) for index in range(len(views))}
    for data, view in zip(files.values(), views, strict=True):
        data.place(view.plane(Part.CODES))

    def noted(path, mode, plain=Path.open):
        opened.append(plain(path, mode))
        most_open.append(sum(not file.closed for file in opened))
        return opened[-1]

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", noted)
        write_files(files, lambda size: None)
    assert sum(read) == base.rows and len(read) > 1
    assert max(most_open) < 20 and all(file.closed for file in opened)
    for path, view in zip(files, views, strict=True):
        assert path.read_bytes() == view.read(0, view.rows).parts[Part.CODES].tobytes()


def test_the_scale_search_beats_plain_rounding_and_reports_its_error():
    weight, values = stored(Type.F32)
    searched = Requantized(weight, Form(Element.I4, 128))
    error = np.linalg.norm(whole(searched) - values) / np.linalg.norm(values)
    groups = values.reshape(-1, 128)

    def error_with(steps):
        return np.linalg.norm((groups / steps).round().clip(-8, 7) * steps - groups) / np.linalg.norm(values)

    plain = error_with(np.take_along_axis(groups, abs(groups).argmax(1)[:, None], 1) / -8)
    calibrated = best_scales(values, searched.form, np.ones(values.shape[1], np.float32))
    assert error_with(calibrated.reshape(-1, 1)) < 0.95 * plain
    assert error < plain  # without calibration the search clips little, which serves a model better
    assert relative_error([searched]) == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize(("code", "group"), [(Element.I4, 32), (Element.I8, 512)])
def test_requantising_zeros_gives_zeros(code, group):
    weight, _ = stored(Type.F32, blocks=np.zeros((24, 2048), np.uint8))
    assert not whole(Requantized(weight, Form(code, group))).any()
