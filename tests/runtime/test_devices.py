"""The choice among several GPUs. They are mocks, whose work the CPU does."""

import json

import pytest
from typer.testing import CliRunner

import ggmlc
from ggmlc.cli import app
from ggmlc.runtime.server import listener
from ggmlc.support.errors import GgmlcError
from ggmlc.support.openvino_library import genai, ov
from tests.helpers.extras import skip_without
from tests.helpers.marks import slow

Type = ov.properties.device.Type
IRIS = ("Intel(R) Iris(R) Xe Graphics (iGPU)", Type.INTEGRATED)
ARC = ("Intel(R) Arc(TM) A770 Graphics (dGPU)", Type.DISCRETE)
GEFORCE = ("NVIDIA GeForce RTX 4060 (dGPU)", Type.DISCRETE)


@pytest.fixture
def machine(monkeypatch):
    """Gives the machine some GPUs. Returns the names of the devices that models are then loaded on."""
    used, pipeline = [], genai.LLMPipeline

    def install(*gpus):
        class Core(ov.Core):
            def get_property(self, device, name):
                kind, _, number = device.partition(".")
                if kind != "GPU":
                    return super().get_property(device, name)
                if name == "AVAILABLE_DEVICES":
                    return list(map(str, range(len(gpus))))
                values = dict(zip(("FULL_DEVICE_NAME", "DEVICE_TYPE"), gpus[int(number or 0)], strict=True))
                values["OPTIMIZATION_CAPABILITIES"] = ["GPU_HW_MATMUL"] * ("Arc" in values["FULL_DEVICE_NAME"])
                return (values | {"SUPPORTED_PROPERTIES": dict.fromkeys(values, "RO")})[name]

            def compile_model(self, model, device, properties):
                used.append(device)
                return super().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

        monkeypatch.setattr(ov, "Core", Core)
        monkeypatch.setattr(
            genai, "LLMPipeline", lambda path, device, **_: used.append(device) or pipeline(path, "CPU")
        )
        return used

    return install


@pytest.fixture(scope="module")
def folders(case_file, tmp_path_factory):
    root = tmp_path_factory.mktemp("devices")
    made = {"gpu": ("llama", "gpu"), "cpu": ("llama", "cpu"), "vectors": ("bert", "gpu")}
    return {name: ggmlc.compile(case_file(case), target, root / name).path for name, (case, target) in made.items()}


@pytest.mark.parametrize(
    ("gpus", "name", "device"),
    [
        ([IRIS, ARC], None, "GPU.1"),
        ([IRIS, GEFORCE], None, "GPU.0"),
        ([IRIS, GEFORCE, ARC, ARC], None, "GPU.2"),
        ([IRIS], None, "GPU"),
        ([], None, "CPU"),
        ([IRIS, ARC], "gpu.0", "GPU.0"),
        ([IRIS, ARC], "GPU", "GPU.0"),
        ([ARC], "GPU.0", "GPU"),
        ([IRIS, ARC], "CPU", "CPU"),
        ([], "CPU", "CPU"),
    ],
)
def test_which_device_runs_it(machine, folders, gpus, name, device):
    used = machine(*gpus)
    model = ggmlc.load(folders["gpu"], device=name)
    model.logits([1, 2])
    assert used == [device]
    assert bool(model.notes) == (not gpus and name is None)


@pytest.mark.parametrize("name", ["GPU.2", "NPU", "", "AUTO", "GPU.1,GPU.0"])
def test_a_wrong_name_gets_the_list(machine, folders, name):
    machine(IRIS, ARC)
    with pytest.raises(GgmlcError, match=r"no device .* GPU\.0 \(Intel.*Iris.*, GPU\.1 \(Intel.*Arc.*, CPU \("):
        ggmlc.load(folders["gpu"], device=name)


def test_a_gpu_that_is_asked_for_is_not_replaced_by_the_cpu(machine, folders):
    machine()
    with pytest.raises(GgmlcError, match=r"no device 'GPU'.* Choose from CPU \("):
        ggmlc.load(folders["gpu"], device="GPU")


@pytest.mark.parametrize("target", ["cpu", slow("npu"), slow("circle")])
def test_other_targets_have_no_choice(target, case_file, tmp_path):
    skip_without(target)
    artifact = ggmlc.compile(case_file("bert"), target, tmp_path / "out", context=32)
    assert ggmlc.load(artifact, device="cpu")
    with pytest.raises(GgmlcError, match=r"cannot run on 'GPU\.1': its only device here is CPU"):
        ggmlc.load(artifact, device="GPU.1")


@pytest.mark.parametrize(
    "command",
    [
        ["run", "gpu", "--prompt=Hi", "--max-tokens=2"],
        ["embed", "vectors", "Hi"],
        ["verify", "gpu"],
        ["bench", "vectors"],
    ],
    ids=lambda command: command[0],
)
def test_commands_take_the_option(machine, folders, command, monkeypatch):
    used = machine(IRIS, ARC, ARC)
    monkeypatch.setattr("ggmlc.terminal.piped.piped_prompt", lambda prompt, raw: prompt)
    name, folder, *rest = command
    result = CliRunner().invoke(app, [name, str(folders[folder]), *rest, "--device=GPU.2"], catch_exceptions=False)
    assert result.exit_code == 0 and set(used) == {"GPU.2"}


def test_a_benchmark_names_the_chosen_gpu(machine, folders):
    machine(IRIS, ARC)
    result = CliRunner().invoke(app, ["bench", str(folders["vectors"]), "--json"], catch_exceptions=False)
    assert json.loads(result.stdout)["device"] == {"kind": "GPU", "name": ARC[0], "driver": None}


def test_the_server_places_only_its_gpu_artefacts(machine, folders, monkeypatch):
    used = machine(IRIS, ARC)
    monkeypatch.setattr(listener._Server, "run", lambda *_: None)
    serve = ["serve", "--port=0", "--device=GPU.0"]
    CliRunner().invoke(app, [*serve, *map(str, folders.values())], catch_exceptions=False)
    assert used == ["GPU.0", "CPU", "GPU.0"]
    with pytest.raises(GgmlcError, match="its only device here is CPU"):
        CliRunner().invoke(app, [*serve, str(folders["cpu"])], catch_exceptions=False)


def test_a_mixture_for_xmx_is_refused_on_a_chosen_gpu_without_it(machine, case_file, tmp_path):
    artifact = ggmlc.compile(case_file("mixtral"), "gpu", tmp_path / "out", platform="xmx")
    machine(IRIS, ARC)
    assert ggmlc.load(artifact).session.device == "GPU.1"
    with pytest.raises(GgmlcError, match="--platform no-xmx"):
        ggmlc.load(artifact, device="GPU.0")
