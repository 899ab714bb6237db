"""Finds the GPU and NVIDIA's libraries, and unpacks the kit."""

import ctypes
import importlib.util
import lzma
import os
import shutil
import tarfile
from pathlib import Path
from typing import Any


class UnusableError(Exception):
    """The machine or the kit cannot run a part at all."""


def describe_gpu() -> dict[str, Any]:
    """Asks the driver, and does not open the GPU, so that all of its memory stays free."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise UnusableError("no GPU: no NVIDIA driver is installed; run this on a GPU machine") from None
    gpu = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(gpu), 0):
        raise UnusableError(f"no GPU: the driver answers with error {status}; see whether nvidia-smi works")
    name, memory, version = ctypes.create_string_buffer(256), ctypes.c_size_t(), ctypes.c_int()
    driver.cuDeviceGetName(name, len(name), gpu)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), gpu)
    driver.cuDriverGetVersion(ctypes.byref(version))
    return {"name": name.value.decode(), "memory_bytes": memory.value, "driver_cuda_version": version.value}


def toolkit_folders() -> list[Path]:
    named = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    nvcc = shutil.which("nvcc")
    return [Path(name) for name in named if name] + ([Path(nvcc).resolve().parents[1]] if nvcc else [])


def library_folders() -> list[Path]:
    """Those that hold cuBLASLt or NCCL. PyTorch's come first, so that it never gets the toolkit's."""
    nvidia = importlib.util.find_spec("nvidia")
    packages = [Path(folder) for folder in (nvidia and nvidia.submodule_search_locations) or []]
    folders = [folder for package in packages for folder in sorted(package.glob("*/lib"))]
    folders += [toolkit / name for toolkit in toolkit_folders() for name in ("lib64", "lib")]
    return [
        folder
        for folder in dict.fromkeys(folders)
        if any(folder.glob("libcublasLt.so.*")) or any(folder.glob("libnccl.so.2"))
    ]


def unpack(file: Path, scratch: Path) -> Path:
    try:
        with tarfile.open(file, "r:xz") as packed:
            for member in packed:  # In one pass, because listing them first would decompress them twice.
                packed.extract(member, scratch, filter="data")
    except (FileNotFoundError, NotADirectoryError):
        raise UnusableError(f"{file} is missing; make it with './dev gpu-kit', and copy it here") from None
    except (tarfile.TarError, lzma.LZMAError, EOFError) as error:
        raise UnusableError(f"{file} is damaged ({error}); copy it again") from None
    return scratch / file.name.partition(".")[0]
