"""OpenVINO's GPU plugin on Intel's OpenCL runtime for CPUs. It needs a process of its own, with libraries preloaded."""

import os

import pytest

from ggmlc.support.child import Child
from tests.helpers.tools import TOOLS

_HOME = TOOLS / "opencl"
_ENVIRONMENT = {
    # OpenVINO's own TBB is too old for the runtime.
    "LD_PRELOAD": " ".join(str(_HOME / name) for name in ("as-gpu.so", "lib/libOpenCL.so.1", "lib/libtbb.so.12")),
    "LD_LIBRARY_PATH": str(_HOME / "lib"),
    "OCL_ICD_FILENAMES": str(_HOME / "lib" / "libintelocl.so"),
    "OCL_ICD_VENDORS": str(_HOME / "no-other-drivers"),
    "CL_CONFIG_CPU_SUB_GROUP_CONSTRUCTION": "-1",  # across all axes of a work group, as on a GPU
    "OV_GPU_MAX_KERNELS_PER_BATCH": "64",  # each build costs a third of a second, however few kernels it has
}

needs_opencl = pytest.mark.skipif(not _HOME.exists() and not os.environ.get("CI"), reason="needs .ci/install-opencl")


def on_gpu(function, *arguments):
    """The result of a function that sees the stand-in as its GPU."""
    with Child("The GPU plugin", object, next_step="", environment=_ENVIRONMENT) as child:
        return child.call(_apply, function, arguments)


def _apply(_, function, arguments):
    return function(*arguments)
