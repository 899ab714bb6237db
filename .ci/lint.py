"""Runs every formatter and linter; `./dev lint` calls this from the repository's root."""

import argparse
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import dependencies
from dependencies import project_files

ROOT = Path.cwd()
BUILD = ROOT / "build"
# Outside the checkout, so that a fresh clone of unchanged files is quick too.
TIDY_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "zrun" / "clang-tidy"
PREFIX = os.environ["CONDA_PREFIX"]
CONDA_TOOLCHAIN = [
    "--target=x86_64-conda-linux-gnu",
    f"--gcc-toolchain={PREFIX}",
    f"--sysroot={PREFIX}/x86_64-conda-linux-gnu/sysroot",
]
# Headers that replace the product's headers of the same name in the emulated GPU.
GPU_DOUBLES = ROOT / "test" / "gpu_doubles" / "include"
INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)
PUBLIC_INCLUDE = re.compile(r"^#include <(zrun/[^>]+)>", re.MULTILINE)


def succeeds(*command: str) -> bool:
    print(f"lint: {command[0]}", flush=True)
    return subprocess.run(command, check=False).returncode == 0


def dependencies_pass() -> bool:
    print("lint: dependencies", flush=True)
    return dependencies.main() == 0


@cache
def includes_of(path: Path) -> frozenset[Path]:
    """The file and all of the project's headers that it includes, directly or not."""
    found = {path}
    for name in INCLUDE.findall(path.read_text()):
        # The examples include headers from their own folder.
        preferred = GPU_DOUBLES / name if "/" in name else path.with_name(name)
        found |= includes_of(preferred if preferred.exists() else ROOT / name.replace(".pb.h", ".proto"))
    for name in PUBLIC_INCLUDE.findall(path.read_text()):
        found |= includes_of(ROOT / "include" / name)
    return frozenset(found)


def clang_flags(command: str) -> tuple[list[str], str | None]:
    """A g++ command's flags without its input and output, and the header that it has precompiled."""
    words = iter(shlex.split(command)[1:])
    # conda's g++ searches its own prefix without being told, so the compile commands leave it out.
    flags, precompiled = [f"-isystem{PREFIX}/include", *CONDA_TOOLCHAIN], None
    # A program outside the build needs the public headers. SIMD kernels are the same text for every target.
    flags += [f"-I{ROOT}/include", "-DHWY_COMPILE_ONLY_STATIC"]
    for word in words:
        if word == "-include":
            precompiled = next(words)
        elif word in ("-o", "-c", "-x"):
            next(words)
        elif not word.startswith(("-Winvalid-pch", "-Wno-subobject", "-fsanitize", "-fno-sanitize", "-O")):
            flags.append(word)
    return flags, precompiled


class Tidy:
    """Runs clang-tidy on the sources that have changed since they last passed it."""

    def __init__(self, scratch: Path) -> None:
        settings = [*project_files("*.clang-tidy"), "pixi.toml"]
        self.toolchain = b"".join(Path(name).read_bytes() for name in settings)
        self.commands: dict[Path, str] = {}
        self.groups: dict[Path, Path] = {}  # Each source's unity file, or the source itself.
        # The kernels are also compiled for the host, and that is the form that clang-tidy can read.
        for entry in json.loads((BUILD / "compile_commands.json").read_text()):
            if "nvcc" in entry["command"].split()[0]:
                continue
            unit = Path(entry["file"]).resolve()
            members = map(Path, INCLUDE.findall(unit.read_text())) if unit.parent.name == "Unity" else [unit]
            for member in members:
                self.commands.setdefault(member, entry["command"])
                self.groups.setdefault(member, unit)
        self.scratch = scratch
        for name in settings:
            (scratch / name).parent.mkdir(exist_ok=True)
            shutil.copy(name, scratch / name)
        self.lock = threading.Lock()

    def precompile(self, header: str) -> Path:
        """clang's own copy of a header that the build precompiles, which saves it a third of its time."""
        output = self.scratch / hashlib.sha256(header.encode()).hexdigest()
        with self.lock:
            if not output.exists():
                flags, _ = clang_flags(self.commands[Path(f"{header}.cxx").resolve()])
                command = ["clang-22", *flags, "-w", "-fpch-instantiate-templates", "-xc++-header", header]
                subprocess.run([*command, "-o", output], check=True)
        return output

    def command(self, source: Path) -> str:
        # A stand-in for a missing library is not in this build, and is read with a neighbour's flags.
        nearest = max(self.commands, key=lambda path: len(os.path.commonpath([path, source])))
        return self.commands.get(source, self.commands[nearest])

    def stamp(self, source: Path) -> Path:
        """A file that exists if the source has passed as it is now."""
        flags, _ = clang_flags(self.command(source))
        digest = hashlib.sha256(self.toolchain + shlex.join(flags).replace(str(ROOT), "").encode())
        for path in sorted(includes_of(source)):
            digest.update(path.read_bytes())
        return TIDY_CACHE / digest.hexdigest()

    def pass_together(self, sources: list[Path]) -> bool:
        """Checks the sources as one file, because parsing their headers takes most of the time."""
        stamps = [self.stamp(source) for source in sources]
        texts = {source: source.read_text() for source in sources}
        joined = self.scratch / sources[0].relative_to(ROOT)  # So that the same .clang-tidy applies.
        joined.parent.mkdir(parents=True, exist_ok=True)
        joined.write_text("".join(texts.values()))
        places = [
            f"{source}:{line + 1}" for source, text in texts.items() for line in range(text.count("\n"))
        ]
        flags, header = clang_flags(self.command(sources[0]))
        if header:
            flags += ["-include-pch", str(self.precompile(header))]
        # A file of SIMD kernels includes itself, so it must keep its name.
        checked = joined if len(sources) > 1 else sources[0]
        arguments = ["clang-tidy", "--quiet", str(checked), "--", "-xc++", *flags]
        result = subprocess.run(arguments, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            place = re.compile(rf"{re.escape(str(joined))}:(\d+)")
            print(
                place.sub(lambda match: places[int(match[1]) - 1], result.stdout + result.stderr), flush=True
            )
            return False
        for stamp in stamps:
            stamp.touch()
        return True


def tidy_all() -> bool:
    print("lint: clang-tidy", flush=True)
    TIDY_CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        tidy = Tidy(Path(scratch))
        groups = defaultdict(list)
        for source in (ROOT / name for name in project_files("*.cpp", "*.cu")):
            if not tidy.stamp(source).exists():
                groups[tidy.groups.get(source, source)].append(source)
        return all(list(pool.map(tidy.pass_together, groups.values())))


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev lint", description=__doc__)
    parser.add_argument("--fix", action="store_true", help="only reformat, and apply ruff's safe fixes")
    fix = parser.parse_args().fix
    formatted = project_files(*dependencies.SOURCE_PATTERNS)
    python = project_files("*.py")
    results = [
        succeeds("clang-format", *(["-i"] if fix else ["--dry-run", "--Werror"]), *formatted),
        succeeds("ruff", "format", *([] if fix else ["--check"]), *python),
        succeeds("ruff", "check", *(["--fix"] if fix else []), *python),
    ]
    if not fix:
        results += [
            dependencies_pass(),
            succeeds("mypy", *(name for name in python if not name.startswith("test/"))),
            succeeds("shellcheck", "dev", *project_files("*/run", "*.sh")),
            tidy_all(),
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
