"""What goes wrong between an artefact and onert is one clear error."""

import sys
from dataclasses import replace

import flatbuffers
import msgspec
import psutil
import pytest
from circle_schema.v0_10 import circle

import ggmlc
from ggmlc.runtime.model import Model
from ggmlc.support.errors import DamagedArtifactError, GgmlcError
from ggmlc.targets import get_target
from tests.helpers.tiny import VOCABULARY
from tests.targets.circle.helpers import needs_onert


def altered(artifact, **fields):
    return replace(artifact, manifest=msgspec.structs.replace(artifact.manifest, **fields))


def test_compiling_needs_no_runtime_and_loading_says_what_to_install(compiled, monkeypatch):
    monkeypatch.setitem(sys.modules, "onert", None)
    artifact = compiled("llama")
    with pytest.raises(GgmlcError, match=r"onert.*pip install .* onert=="):
        ggmlc.load(artifact)


def test_a_missing_extra_is_named(monkeypatch):
    for name in [
        name
        for name in sys.modules
        if name.startswith(("ggmlc.targets.circle", "ggmlc.formats.circle", "circle_schema"))
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "circle_schema", None)
    with pytest.raises(GgmlcError, match=r'pip install .*"circle-schema>='):
        get_target("circle")


@needs_onert
def test_ids_are_checked_before_onert_sees_them_and_its_death_is_an_error(compiled):
    artifact, before = compiled("Q4_0"), set(psutil.Process().children())
    model = ggmlc.load(artifact)
    for stray in (-1, VOCABULARY):
        with pytest.raises(GgmlcError, match=f"no token {stray}"):
            model.logits([1, stray])
    (child,) = set(psutil.Process().children()) - before
    child.kill()
    with pytest.raises(GgmlcError, match="onert was killed"):
        model.logits([1])


@needs_onert
@pytest.mark.slow
def test_a_manifest_that_contradicts_the_files_is_refused(compiled):
    artifact = compiled("llama")
    model, limits = artifact.manifest.model, artifact.manifest.limits
    for fields, message in [
        ({"details": {}}, "does not list the Circle files"),
        ({"details": {"files": ["../model.circle"]}}, "does not list '../model.circle'"),
        ({"model": msgspec.structs.replace(model, vocabulary=1 << 20)}, "do not give the output"),
        ({"limits": msgspec.structs.replace(limits, prefill_chunk=5)}, "does not fit the input"),
    ]:
        with pytest.raises(DamagedArtifactError, match=message):
            Model(altered(artifact, **fields)).logits([1, 2])


@needs_onert
@pytest.mark.parametrize(("operator", "message"), [("RUN_MODEL", "open another file"), ("SVDF", "It said .*SVDF")])
def test_a_foreign_operator_is_refused(compiled, operator, message):
    artifact = compiled("llama")
    path, builder = artifact.file("model.circle"), flatbuffers.Builder()
    model = circle.Model.ModelT.InitFromPackedBuf(path.read_bytes())
    code = model.operatorCodes[0]
    code.builtinCode = code.deprecatedBuiltinCode = getattr(circle.BuiltinOperator.BuiltinOperator, operator)
    builder.Finish(model.Pack(builder), b"CIR0")
    path.write_bytes(builder.Output())
    with pytest.raises(GgmlcError, match=message):
        Model(artifact)
