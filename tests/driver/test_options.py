import json

import pytest
from typer.testing import CliRunner

import ggmlc
from ggmlc.artifact.options import flags_of, spelled
from ggmlc.cli import app
from ggmlc.support.errors import GgmlcError


@pytest.mark.parametrize("command", ["compile", "export_ir", "inspect"])
def test_a_command_and_its_function_take_the_same_options(case_file, command):
    shown = CliRunner().invoke(app, [command.replace("_", "-"), "--help"]).output
    assert [name for name in flags_of(command) if spelled(name) not in shown] == []
    foreign = "stateless" if command == "compile" else "soc"
    assert spelled(foreign) not in shown
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{foreign}'"):
        getattr(ggmlc, command)(case_file("llama"), *["cpu"] * (command == "compile"), **{foreign: True})


def test_the_program_can_be_dumped_after_each_pass(case_file, case_lora, tmp_path):
    dumps, options = tmp_path / "dumps", {"context": 32, "lora": case_lora("lora-llama")}
    artifact = ggmlc.export_ir(case_file("lora-llama"), tmp_path / "out", dump_ir=dumps, **options)
    first, *_, last = sorted(dumps.iterdir())
    assert (first.name, last.name[3:]) == ("00-traced.txt", "legalize.txt")
    assert "%layer1.attention0: float[batch, 4, tokens, 16] = Attention(" in first.read_text()
    assert [line for line in last.read_text().splitlines() if line.startswith("graph")] == [
        "graph prefill",
        "graph decode",
    ]
    assert json.loads((artifact.path / "ggmlc.json").read_bytes())["options"] == {"context": 32}
    with pytest.raises(GgmlcError, match="is not empty"):
        ggmlc.export_ir(case_file("llama"), tmp_path / "other", dump_ir=dumps)
