"""Turns a wheel that needs the conda environment into one that needs only glibc.

auditwheel would leave libstdc++ to the host, and conda's libraries need a newer one than most hosts have. Two
copies of it in a process corrupt each other's locales, so here every C++ symbol gets a name of its own too.
"""

import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import elf
from elf import PREFIX
from licences import write_licences

MPI = re.compile(r"libmpi\.so.*")
# A process can have only one unwinder, so the host's is used. Ours adds arithmetic routines that it may lack.
UNWINDER = "libgcc_s.so.1"
OLDEST_HOST_UNWINDER = (7, 0)


def run_wheel_tool(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "wheel", *arguments], check=True, stdout=subprocess.DEVNULL)


def private_name(library: str) -> str:
    return "libzrun-" + library.removeprefix("lib")


def bundle(top: Path, scratch: Path, licences: Path) -> None:
    lib = top / "zrun.libs"
    libraries = elf.needed_libraries(elf.files_in(top), leaving_out=MPI)
    for name, file in libraries.items():
        elf.copy(file, lib / private_name(name))
    files = elf.files_in(top)

    symbols = elf.defined_symbols(libraries["libstdc++.so.6"])
    symbols |= {name for file in files for name in elf.defined_symbols(file) if name.startswith("_Z")}
    new_names = scratch / "symbols"
    new_names.write_text("".join(f"{name} {name}.zrun\n" for name in sorted(symbols)))
    for file in files:
        elf.patch(file, "--rename-dynamic-symbols", new_names)
        bundled = [name for name in elf.direct_needs(file) if name in libraries]
        if UNWINDER in bundled and elf.newest_version("GCC", [file]) <= OLDEST_HOST_UNWINDER:
            bundled.remove(UNWINDER)
        if bundled:
            elf.patch(
                file, *(word for name in bundled for word in ("--replace-needed", name, private_name(name)))
            )
        if file.parent == lib:
            elf.patch(file, "--set-soname", file.name)
        elf.search_in(file, [lib])

    certificates = PREFIX / "ssl" / "cacert.pem"
    shutil.copy(certificates, top / "zrun")
    write_licences([*libraries.values(), certificates], licences)


def make_portable(wheel: Path, scratch: Path, output: Path) -> Path:
    run_wheel_tool("unpack", wheel, "--dest", scratch / "unpacked")
    [top] = (scratch / "unpacked").iterdir()
    [metadata] = top.glob("*.dist-info")
    bundle(top, scratch, metadata / "licenses" / "bundled")
    major, minor = elf.newest_version("GLIBC", elf.files_in(top))
    tag = f"manylinux_{major}_{minor}_{platform.machine()}"
    run_wheel_tool("pack", top, "--dest-dir", output)
    run_wheel_tool("tags", "--remove", "--platform-tag", tag, output / wheel.name)
    return output / f"{wheel.name.rpartition('-')[0]}-{tag}.whl"
