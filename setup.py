"""Chooses the GPUs to build for, and has CMake and Ninja build the kernels for them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
KERNEL_BUILD_TOOLS = ["cmake>=3.26", "ninja", "nvidia-cutlass==4.2.0.0", "pybind11>=3.1"]


def requested_capabilities() -> str:
    """The compute capabilities that were asked for, or else those of the visible GPUs."""
    if "TORCH_CUDA_ARCH_LIST" in os.environ:
        return os.environ["TORCH_CUDA_ARCH_LIST"]
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True, check=False)
    return result.stdout if result.returncode == 0 else ""


def cuda_architectures() -> list[str]:
    """The same in CMake's notation."""
    architectures = []
    for entry in requested_capabilities().replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if not match:
            sys.exit(f"TORCH_CUDA_ARCH_LIST takes entries such as 8.6 or 8.0+PTX, got {entry!r}")
        major, minor, with_ptx = match.groups()
        architectures.append(f"{major}{minor}-real")
        if with_ptx:
            architectures.append(f"{major}{minor}-virtual")
    return list(dict.fromkeys(architectures))


def find_nvcc() -> str:
    cuda_home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which(f"{cuda_home}/bin/nvcc" if cuda_home else "nvcc")
    nvcc = nvcc or shutil.which("/usr/local/cuda/bin/nvcc")
    if not nvcc:
        sys.exit(
            "fused_mha needs nvcc to build kernels for this GPU: CUDA 12.5 or newer, and below 13 "
            "for a GPU before SM 75. Put it on PATH or set CUDA_HOME, or set "
            "TORCH_CUDA_ARCH_LIST='' to install without kernels."
        )
    return nvcc


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11  # noqa: PLC0415 - installed only when there are kernels to build

        settings = {
            "CMAKE_CUDA_ARCHITECTURES": ";".join(cuda_architectures()),
            "CMAKE_CUDA_COMPILER": find_nvcc(),
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name))
            .resolve()
            .parent,
            "FUSED_MHA_KERNELS": os.environ.get("FUSED_MHA_KERNELS", "."),
            "FUSED_MHA_PRESET": os.environ.get("FUSED_MHA_PRESET", "release"),
            "FUSED_MHA_PYTHON": "ON",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        # Fresh, since an isolated build's tools are gone by the next build.
        self.spawn(["cmake", "--fresh", "-GNinja", f"-S{ROOT}", f"-B{self.build_temp}", *defines])
        self.spawn(["cmake", "--build", self.build_temp])


if cuda_architectures():
    setup(
        ext_modules=[Extension("fused_mha._C", sources=[])],
        cmdclass={"build_ext": CMakeBuild},
        setup_requires=KERNEL_BUILD_TOOLS,
    )
else:
    setup()
