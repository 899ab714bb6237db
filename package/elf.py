"""Reads and changes programs and shared libraries, through binutils and patchelf."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

PREFIX = Path(os.environ["CONDA_PREFIX"]).resolve()
# Every machine has glibc, and a program must use the host's copy.
GLIBC = re.compile(r"(ld-linux.*|lib(c|dl|m|mvec|pthread|resolv|rt|util))\.so\.\d+")


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def binutil(name: str) -> Path:
    return PREFIX / "x86_64-conda-linux-gnu" / "bin" / name


def patch(file: Path, *arguments: str | Path) -> None:
    subprocess.run(["patchelf", *arguments, file], check=True)


def files_in(folder: Path) -> list[Path]:
    def is_elf(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    return sorted(
        path for path in folder.rglob("*") if path.is_file() and not path.is_symlink() and is_elf(path)
    )


def direct_needs(file: Path) -> list[str]:
    return output_of("patchelf", "--print-needed", file).split()


def needed_libraries(files: Iterable[Path], leaving_out: re.Pattern[str] | None = None) -> dict[str, Path]:
    """The libraries that the files load from the conda environment, directly or not, by their sonames."""
    found: dict[str, Path] = {}
    waiting = list(files)
    while waiting:
        file = waiting.pop()
        for name in direct_needs(file):
            if name in found or GLIBC.fullmatch(name) or (leaving_out and leaving_out.fullmatch(name)):
                continue
            if not (PREFIX / "lib" / name).exists():
                raise SystemExit(f"{file} needs {name}, which {PREFIX} lacks; add its package to pixi.toml")
            found[name] = (PREFIX / "lib" / name).resolve()
            waiting.append(found[name])
    return found


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)
    if ".debug_info" in output_of(binutil("readelf"), "--sections", "--wide", target):
        subprocess.run([binutil("strip"), "--strip-debug", target], check=True)


def search_in(file: Path, folders: Iterable[Path], before_environment: bool = True) -> None:
    """Makes `file` look for its libraries in `folders`, wherever they are moved together."""
    path = ":".join(f"$ORIGIN/{os.path.relpath(folder, file.parent)}" for folder in folders)
    patch(file, "--remove-rpath")
    patch(file, *(["--force-rpath"] if before_environment else []), "--set-rpath", path)


def defined_symbols(file: Path) -> set[str]:
    listing = output_of(binutil("nm"), "--dynamic", "--defined-only", "--without-symbol-versions", file)
    return {name for _, kind, name in map(str.split, listing.splitlines()) if kind != "A"}


def newest_version(family: str, files: Iterable[Path]) -> tuple[int, int]:
    """The newest of the symbol versions, such as GLIBC_2.28, that the files name."""
    listings = "".join(output_of(binutil("readelf"), "--version-info", file) for file in files)
    versions = re.findall(rf"Name: {family}_(\d+)\.(\d+)", listings)
    return max(((int(major), int(minor)) for major, minor in versions), default=(0, 0))
