"""An artefact still works after the ways in which people ship a folder, and tells nothing about its maker."""

import os
import shutil
import subprocess
import sys

import pytest

import ggmlc
from ggmlc.support.errors import GgmlcError
from ggmlc.targets import DEVICE_NAMES
from tests.helpers import cases
from tests.helpers.extras import skip_without
from tests.helpers.marks import slow_except

FORMS = [*DEVICE_NAMES, "onnx"]


def build(file, form, folder, **options):
    skip_without("ascend" if form == "onnx" else form)
    if form == "onnx":
        return ggmlc.export_ir(file, folder, format=form, context=64, **options)
    chip = {"soc": "SM8650", "prefill_chunk": 8} if form == "qnn" else {}
    return ggmlc.compile(file, form, folder, context=64, **chip, **options)


def behaviour(folder):
    model = ggmlc.load(folder)
    return model.tokenizer.encode_chat([{"role": "user", "content": "Hi"}]), str(model.generate("Hi", max_tokens=3))


def forms(*quick):
    return slow_except(FORMS, quick)


@pytest.mark.skipif(not shutil.which("git"), reason="needs Git")
@pytest.mark.parametrize("form", forms("npu"))
def test_a_git_checkout_with_windows_line_ends(case_file, tmp_path, form):
    artifact = build(case_file("llama"), form, tmp_path / "origin" / "model")
    git = ["git", "-c", "core.autocrlf=true", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in ["init"], ["add", "."], ["commit", "-m", "Add"], ["clone", ".", "../clone"]:
        subprocess.run([*git, *command], cwd=tmp_path / "origin", check=True, capture_output=True)
    folder = tmp_path / "clone" / "model"
    assert b"\r\n" in (folder / "chat_template.jinja").read_bytes()
    assert behaviour(folder) == behaviour(artifact)
    assert ggmlc.verify(folder, case_file("llama")).ok
    build(case_file("llama"), form, folder, force=True)


def test_an_edit_is_still_noticed_among_windows_line_ends(case_file, tmp_path):
    folder = build(case_file("llama"), "cpu", tmp_path / "out").path
    (folder / "config.json").write_bytes((folder / "config.json").read_bytes().replace(b"\n", b"\r\n").upper())
    with pytest.raises(GgmlcError, match="has changed"):
        ggmlc.load(folder)
    with pytest.raises(GgmlcError, match="has been edited"):
        build(case_file("llama"), "cpu", folder, force=True)


def in_hub_cache(folder, repository):
    """As huggingface_hub lays a download out: a snapshot of relative links into a store of blobs."""
    (folder / "README.md").write_text("A model card")
    snapshot = repository / "snapshots" / "0123"
    (repository / "blobs").mkdir(parents=True)
    for index, file in enumerate(path for path in folder.rglob("*") if path.is_file()):
        blob, link = shutil.copyfile(file, repository / "blobs" / f"{index:040x}"), snapshot / file.relative_to(folder)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return snapshot


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
@pytest.mark.parametrize("form", forms("cpu", "ascend"))
def test_the_hubs_cache_of_links(case_file, tmp_path, form):
    artifact = build(case_file("llama"), form, tmp_path / "out")
    snapshot = in_hub_cache(artifact.path, tmp_path / "models--owner--name")
    assert behaviour(snapshot) == behaviour(artifact)
    assert ggmlc.verify(snapshot, case_file("llama")).ok
    (snapshot / "notes.json").symlink_to(case_file("llama"))
    with pytest.raises(GgmlcError, match="link that leaves"):
        ggmlc.load(snapshot)


@pytest.mark.parametrize("form", forms("cpu"))
@pytest.mark.parametrize("output", ["alice/compiled/out", "elsewhere/out"])
def test_no_file_names_the_home_folder(tmp_path, monkeypatch, form, output):
    (models := tmp_path / "alice" / "models").mkdir(parents=True)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(models.parent))
    adapter = cases.ADAPTERS["lora-llama"].write(models / "adapter.gguf")
    artifact = build(cases.CASES["lora-llama"].write(models / "model.gguf"), form, tmp_path / output, lora=adapter)
    assert [path.name for path in artifact.path.rglob("*") if path.is_file() and b"alice" in path.read_bytes()] == []
    assert ggmlc.verify(artifact).comparison
