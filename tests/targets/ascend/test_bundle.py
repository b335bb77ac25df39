"""The bundle's writer and parser."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ggmlc
from ggmlc.formats.mindir import wire
from ggmlc.formats.mindir.schema import ELEMENTS, ModelProto, attribute
from ggmlc.targets.ascend import bundle as names
from ggmlc.targets.ascend.bundle import COMPILED, PORTABLE, Bundle, DynamicCache, RefData, Tensor, attributes_for
from ggmlc.targets.ascend.reader import read_bundle
from ggmlc.targets.ascend.writer import SPLIT_ABOVE, BundleWriter
from ggmlc.targets.base import Silent
from tests.targets.ascend.samples import read_or_refuse, write_sample

# The sample in its compiled state, as the converter of MindSpore Lite 2.0.0 saved it with `optimize = "none"`.
WRITTEN_BY_LITE = Path(__file__).with_name("written_by_lite.mindir")


def tensors(least_length, **sizes):
    shapes = st.lists(st.integers(least_length, 6), max_size=4).map(tuple)
    tensor = st.builds(Tensor, st.text(min_size=1, max_size=8), st.sampled_from(list(ELEMENTS)), shapes)
    return st.lists(tensor, max_size=4, unique_by=lambda tensor: tensor.name, **sizes)


def bytes_at(folder, location):
    return (folder / location.file).read_bytes()[location.offset : location.offset + location.size]


@settings(max_examples=60)
@given(
    inputs=tensors(-1),
    outputs=tensors(-1, min_size=1),
    refs=tensors(0),
    payload=st.binary(min_size=1, max_size=300),
    state=st.sampled_from([PORTABLE, COMPILED]),
    cache=st.none() | st.builds(DynamicCache, st.booleans(), st.booleans(), st.sampled_from(names.LAYOUTS)),
    split=st.booleans(),
    random=st.randoms(use_true_random=True),
)
def test_write_then_parse_is_the_identity(inputs, outputs, refs, payload, state, cache, split, random):
    writer, refs = (
        BundleWriter("graph", SPLIT_ABOVE + split),
        [ref._replace(name=f"ref data {ref.name}") for ref in refs],
    )
    contents = {ref: random.randbytes(ref.size) for ref in refs if random.random() < 0.6}
    ref_data = [RefData(ref, writer.store(ref, contents[ref]) if ref in contents else None) for ref in refs]
    stored, attributes = writer.store_payload(state.payload, payload), attributes_for(state, outputs)
    bundle = Bundle("graph", inputs, outputs, attributes, state.payload, stored, ref_data, cache)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        writer.write(bundle, folder, Silent())
        assert read_bundle(folder / (names.SPLIT_FILE if split else names.WHOLE_FILE)) == bundle
        assert bytes_at(folder, stored) == payload
        assert {ref: bytes_at(folder, location) for ref, location in ref_data if location} == contents
        assert all(location.offset % 64 == 0 for location in (stored, *bundle.stored.values()))


def test_a_whole_file_is_plain_protobuf(tmp_path):
    graph = ModelProto.FromString(write_sample(tmp_path).read_bytes()).graph
    custom, *others = graph.node
    assert (custom.domain, custom.input) == ("custom_0", ["graph:ids", "graph:gain", "graph:ONNX_graph_data"])
    assert [(parameter.name, parameter.raw_data[-6:]) for parameter in graph.parameter] == [
        ("graph:gain", b"abcdef"),
        ("graph:ONNX_graph_data", b"ayload"),
    ]
    assert [node.domain for node in others if node.domain] == ["custom_0_getitem_0", "custom_0_getitem_1", "make_tuple"]


def test_attributes_are_encoded_as_mindspore_lite_encodes_them(tmp_path):
    """MindSpore casts each item to one exact type, which neither our parser nor its dump would show to be wrong."""

    def kinds(item):
        return item.type, item.ints, item.strings, item.s, [kinds(child) for child in item.values]

    def custom_attributes(path):
        custom = next(p for p in ModelProto.FromString(path.read_bytes()).primitives if p.op_type == "Custom")
        return {item.name: kinds(item) for item in custom.attribute}

    ours = custom_attributes(write_sample(tmp_path, state=COMPILED))
    assert ours.items() <= custom_attributes(WRITTEN_BY_LITE).items()
    assert [item[0] for item in ours["zero_val_ref_datas"][-1]] == [8, 13, 20]  # a string, a uint64 and a tuple


def test_mindspore_lites_own_file_is_parsed(tmp_path):
    ours, theirs = read_bundle(write_sample(tmp_path, state=COMPILED)), read_bundle(WRITTEN_BY_LITE)
    assert ours.attributes.items() <= theirs.attributes.items()
    for field in ("inputs", "outputs", "payload_name", "dynamic_cache"):
        assert getattr(theirs, field) == getattr(ours, field)
    assert [tensor for tensor, _ in theirs.ref_data] == [tensor for tensor, _ in ours.ref_data]
    assert bytes_at(WRITTEN_BY_LITE.parent, theirs.stored["gain"]) == b"abcdef"
    assert ggmlc.inspect(WRITTEN_BY_LITE).contents["payload"]["holds"] == "an OM"


def set_attribute(name, value):
    def change(model):
        next(old for old in model.primitives[0].attribute if old.name == name).CopyFrom(attribute(name, value))

    return change


def set_payload(**fields):
    def change(model):
        for name, value in fields.items():
            setattr(model.graph.parameter[-1].external_data, name, value)

    return change


FAULTS = [
    ("no Custom node", lambda model: setattr(model.primitives[0], "op_type", "MatMul")),
    ("no Custom node", lambda model: model.Clear() or setattr(model, "producer_name", "nobody")),
    ("computes 'Add' beside", lambda model: model.graph.node.add(op_type="Add")),
    ("computes 'Custom' beside", lambda model: model.graph.node.add(op_type="REF::Custom")),
    ("payload is empty", set_payload(length=0)),
    ("payload is misplaced", lambda model: model.graph.node[0].input.reverse()),
    ("payload is misplaced", lambda model: model.graph.node[0].input.pop()),
    ("payload is misplaced", lambda model: model.graph.node[0].ClearField("input")),
    ("which the graph lacks", lambda model: model.graph.parameter.pop(0)),
    ("'gain' is missing", lambda model: model.graph.node[0].input.remove("graph:gain")),
    ("'cache' is missing", set_attribute("zero_val_ref_datas", [])),
    ("not in triples", set_attribute("zero_val_ref_datas", ["cache", 42])),
    ("not in triples", set_attribute("zero_val_ref_datas", ["cache", [1], 42])),
    ("unknown type", set_attribute("zero_val_ref_datas", ["cache", 7, [1]])),
    ("are not text", set_attribute("ref_datas", [1])),
    ("two flags and a layout", set_attribute("dynamic_kv_cache", ["kv_cache_layout", "NCHW"])),
    ("two flags and a layout", set_attribute("dynamic_kv_cache", ["seq_length_dyn"])),
    ("attr is malformed", set_attribute("attr", ["outputs_shape", [256]])),
    ("do not fit its shape", set_payload(length=5)),
    ("beyond the end", set_payload(offset=1 << 40)),
    ("beyond the end", set_payload(offset=-1)),
    ("is missing", set_payload(location="absent")),
    ("is missing", set_payload(location="x" * 5000)),
    *(("leaves the folder", set_payload(location=path)) for path in ["../x", "/x", "a/../../x", "..\\x", "C:x", "\0"]),
    ("leaves the folder", set_payload(location="link")),
]


@pytest.mark.parametrize(("message", "change"), FAULTS)
def test_a_fault_is_refused_by_name(tmp_path, message, change):
    (folder := tmp_path / "bundle").mkdir()
    (tmp_path / "x").write_bytes(bytes(4096))
    (folder / "link").symlink_to(tmp_path / "x")
    path = write_sample(folder, split=True)
    change(model := ModelProto.FromString(path.read_bytes()))
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ggmlc.GgmlcError, match=message):
        ggmlc.inspect(path)


@pytest.mark.parametrize("content", [b"", b"<html>", b"\x3a\x7f", b"\x0a\x01\xff", b"\x80" * 11])
def test_another_kind_of_file_is_refused(tmp_path, content):
    (path := tmp_path / "other.mindir").write_bytes(content)
    with pytest.raises(ggmlc.GgmlcError, match="is not MindIR"):
        ggmlc.inspect(path)


@pytest.mark.parametrize("limit", ["MAX_FIELDS", "MAX_GRAPH_SIZE"])
def test_a_graph_beyond_the_limits_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(wire, limit, 20)
    with pytest.raises(ggmlc.GgmlcError, match="far larger"):
        read_bundle(write_sample(tmp_path))


@pytest.fixture(scope="module", params=[False, True], ids=["whole", "split"])
def sample(request, tmp_path_factory):
    return write_sample(tmp_path_factory.mktemp("sample"), request.param)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 2), st.binary(max_size=3)), min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused(sample, edits):
    data = bytearray(sample.read_bytes())
    for position, replaced, new in edits:
        data[position % len(data) : position % len(data) + replaced] = new
    (path := sample.with_name("damaged.mindir")).write_bytes(data)
    read_or_refuse(path)
