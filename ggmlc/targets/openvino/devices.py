"""The devices that OpenVINO finds, and the choice among several GPUs."""

from ggmlc.support.openvino_library import ov


def device_names(kind: str) -> list[str]:
    """As OpenVINO lists them: GPU if there is one, or GPU.0, GPU.1 and so on."""
    try:
        numbers = ov.Core().get_property(kind, "AVAILABLE_DEVICES")
    except RuntimeError:
        return []
    return [kind] if len(numbers) == 1 else [f"{kind}.{number}" for number in numbers]


def kind_of(device: str) -> str:
    return device.partition(".")[0]


def full_name(device: str) -> str:
    return str(ov.Core().get_property(device, "FULL_DEVICE_NAME")).strip()


def best_gpu(gpus: list[str]) -> str:
    """OpenVINO's own default is the integrated one. It also lists other makers' cards, which it does not support."""

    def merit(gpu: str) -> tuple[bool, bool]:
        return "Intel" in full_name(gpu), "discrete" in str(ov.Core().get_property(gpu, "DEVICE_TYPE")).lower()

    return gpus[0] if len(gpus) == 1 else max(gpus, key=merit)
