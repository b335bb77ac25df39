from dataclasses import replace

import pytest

import ggmlc
from ggmlc.targets.npu import machine
from ggmlc.targets.npu.machine import Machine
from ggmlc.targets.npu.pipeline import ON_CPU
from ggmlc.targets.openvino import session

BARE = Machine("2026.4")


class StandIn(Machine):
    """A machine whose NPU is the CPU: the pipeline builds, exports and imports real blobs, but not for a device."""

    def compiler_properties(self, properties, platform):
        chosen = super().compiler_properties(properties, platform)
        device_only = {"NPU_PLATFORM", "NPU_COMPILER_TYPE", *self._tuning(platform)}
        return {name: value for name, value in chosen.items() if name not in device_only} | ON_CPU


LUNAR_LAKE = StandIn("2026.4", "4000", False, frozenset({"CACHE_MODE", "NPU_COMPILER_DYNAMIC_QUANTIZATION"}))


@pytest.fixture(autouse=True)
def move_to(monkeypatch, tmp_path):
    """Puts the test on another machine. It starts on one with no NPU and no compiler, and with an empty user cache."""

    def move(found, **changes):
        found = replace(found, **changes)
        monkeypatch.setattr(machine, "survey", lambda: found)
        monkeypatch.setattr(session, "has_device", lambda device: bool(found.device))

    monkeypatch.setattr("platformdirs.user_cache_path", lambda name, **_: tmp_path / "cache" / name)
    move(BARE)
    return move


@pytest.fixture
def compiled(case_file, case_lora, tmp_path):
    """Compiles a case, by name, or a model into the test's folder `out`."""

    def compile(model, **options):
        if isinstance(model, str):
            file, options["lora"] = case_file(model), case_lora(model)
        else:
            file = model.write(tmp_path / "model.gguf")
        return ggmlc.compile(file, "npu", tmp_path / "out", **options)

    return compile
