"""No failure, interruption or rival costs the user what was there before."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import ggmlc
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.base import Silent
from tests.helpers.cases import LLAMA


def snapshot(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class Interrupting(Silent):
    """Acts once, when the weights are about to be written."""

    def __init__(self, act):
        self.act = act

    def stage(self, title, total=None):
        self.act()


def fail_with(error):
    def act():
        raise error

    return Interrupting(act)


@pytest.fixture
def out(case_file, tmp_path):
    return ggmlc.export_ir(case_file("qwen3"), tmp_path / "out").path


def test_an_artefact_is_replaced_only_with_force(case_file, out):
    with pytest.raises(GgmlcError, match="--force"):
        ggmlc.export_ir(case_file("llama"), out)
    assert ggmlc.export_ir(case_file("llama"), out, force=True).manifest.model.architecture == "llama"
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("name", ["notes.txt", "sub/deep.txt", ".hidden"])
def test_the_users_files_are_never_replaced(case_file, out, name):
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("mine")
    before = snapshot(out.parent)
    with pytest.raises(GgmlcError, match="ggmlc did not put there"):
        ggmlc.export_ir(case_file("llama"), out, force=True)
    assert snapshot(out.parent) == before


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json"])
def test_the_users_edits_are_never_replaced(case_file, out, name):
    (out / name).write_text("mine")
    with pytest.raises(GgmlcError, match="which has been edited"):
        ggmlc.export_ir(case_file("llama"), out, force=True)
    assert (out / name).read_text() == "mine"


def test_damaged_weights_are_replaced(case_file, out):
    (out / "openvino_model.bin").write_text("cut short")
    assert ggmlc.verify(ggmlc.export_ir(case_file("llama"), out, force=True)).verdict == "match"


def test_a_file_added_while_compiling_is_kept(case_file, out):
    with pytest.raises(GgmlcError, match=r"late\.txt"):
        ggmlc.export_ir(case_file("llama"), out, force=True, progress=Interrupting((out / "late.txt").touch))
    assert (out / "late.txt").exists()


@pytest.mark.parametrize("format", ["openvino", "text"])
def test_neither_the_source_nor_its_folder_is_written(tmp_path, format):
    source = LLAMA.write(tmp_path / "model.gguf")
    before = snapshot(tmp_path)
    for output in (source, tmp_path):
        with pytest.raises(GgmlcError, match="Choose another --output"):
            ggmlc.export_ir(source, output, format=format, force=True)
    assert snapshot(tmp_path) == before


def test_a_printed_graph_is_replaced_only_with_force(case_file, tmp_path):
    ggmlc.export_ir(case_file("llama"), tmp_path / "graph", format="dot")
    with pytest.raises(GgmlcError, match="--force"):
        ggmlc.export_ir(case_file("llama"), tmp_path / "graph", format="text")
    assert (
        ggmlc.export_ir(case_file("llama"), tmp_path / "graph", format="text", force=True)
        == (tmp_path / "graph").read_text()
    )


@pytest.mark.parametrize(
    ("error", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), GgmlcError)]
)
def test_ctrl_c_or_a_full_disk_leaves_all_as_it_was(case_file, out, error, raised):
    before = snapshot(out.parent)
    with pytest.raises(raised):
        ggmlc.export_ir(case_file("llama"), out, force=True, progress=fail_with(error))
    assert snapshot(out.parent) == before


def test_too_little_room_is_reported_before_the_work(case_file, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5000))
    with pytest.raises(GgmlcError, match=r"5\.0 kB free"):
        ggmlc.export_ir(case_file("llama"), tmp_path / "new" / "out", progress=fail_with(AssertionError()))
    assert not list(tmp_path.iterdir())


def test_a_second_compile_to_one_destination_is_refused(cli, case_file, out):
    rivals = []
    rival = Interrupting(lambda: rivals.append(cli("export-ir", case_file("phi3"), "-o", out, "--force")))
    ggmlc.export_ir(case_file("llama"), out, force=True, progress=rival)
    assert "Another ggmlc is writing" in rivals[0].stderr
    assert ggmlc.verify(out, case_file("llama")).verdict == "match"
    assert list(out.parent.iterdir()) == [out]


KILL = """
import os, sys, ggmlc
from pathlib import Path
rename, left = Path.rename, [int(sys.argv[3])]
def counted(self, target):
    if not left[0]:
        os._exit(9)
    left[0] -= 1
    rename(self, target)
    if sys.argv[3] == "2" and not left[0]:
        os._exit(9)
Path.rename = counted
ggmlc.export_ir(sys.argv[1], sys.argv[2], force=True)
"""


@pytest.mark.parametrize(("renames", "survivor"), [(0, "qwen3"), (1, "qwen3"), (2, "llama")])
@pytest.mark.slow
def test_a_kill_leaves_a_whole_artefact_and_the_next_run_clears_up(case_file, out, renames, survivor):
    assert subprocess.run([sys.executable, "-c", KILL, case_file("llama"), out, str(renames)]).returncode == 9
    assert any(path != out for path in out.parent.iterdir())
    assert ggmlc.verify(out, case_file(survivor)).verdict == "match"
    ggmlc.export_ir(case_file("llama"), out, force=True)
    assert list(out.parent.iterdir()) == [out]


def test_a_source_that_changes_is_noticed(tmp_path):
    source = LLAMA.write(tmp_path / "model.gguf")
    for cause, change in [
        ("changed", lambda: os.utime(source, (0, 0))),
        ("shrank", lambda: os.truncate(source, 20_000)),
    ]:
        with pytest.raises(GgmlcError, match=cause):
            ggmlc.export_ir(source, tmp_path / "out", progress=Interrupting(change))
    assert list(tmp_path.iterdir()) == [Path(source)]
