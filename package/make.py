"""Builds the archive and the wheel into dist/; `./dev package` calls this with CMake's options."""

import subprocess
import sys
import tempfile
from pathlib import Path

from archive import ROOT, make_archive
from portable_wheel import make_portable

BUILD = ROOT / "build" / "package"
OUTPUT = ROOT / "dist"


def build_everything(cmake_options: list[str], folder: Path) -> Path:
    """The wheel's build makes the programs too, because they share nearly all objects. Returns the wheel."""
    options = [*cmake_options, "-DZRUN_BUILD_PROGRAMS=ON", "-DZRUN_BUILD_TESTS=OFF", "-DZRUN_WITH_PARQUET=ON"]
    settings = [f"build-dir={BUILD}", "build.targets=all"]
    settings += [f"cmake.define.{option.removeprefix('-D')}" for option in options]
    command = [sys.executable, "-m", "pip", "wheel", "--verbose", "--no-build-isolation", "--no-deps"]
    subprocess.run([*command, *(f"-C{setting}" for setting in settings), "-w", folder, ROOT], check=True)
    [wheel] = folder.glob("*.whl")
    return wheel


def main() -> None:
    OUTPUT.mkdir(exist_ok=True)
    for earlier in [*OUTPUT.glob("zrun-*.tar.gz"), *OUTPUT.glob("zrun-*.whl")]:
        earlier.unlink()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        wheel = build_everything(sys.argv[1:], scratch)
        version = wheel.name.split("-")[1]
        for package in (make_archive(BUILD, version, scratch, OUTPUT), make_portable(wheel, scratch, OUTPUT)):
            print(f"{package.relative_to(ROOT)}  {package.stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
