"""Runs every formatter and linter; `./dev lint` calls this from the repository's root."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path.cwd()
BUILD = ROOT / "build"
# Outside the checkout, so that a fresh clone of unchanged files is quick too.
TIDY_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "zrun" / "clang-tidy"
INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


def project_files(*patterns: str) -> list[str]:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *patterns]
    return [name for name in subprocess.check_output(listing, text=True).splitlines() if Path(name).exists()]


def succeeds(*command: str) -> bool:
    print(f"lint: {command[0]}", flush=True)
    return subprocess.run(command, check=False).returncode == 0


@cache
def includes_of(path: Path) -> frozenset[Path]:
    """The file and all of the project's headers that it includes, directly or not."""
    found = {path}
    for name in INCLUDE.findall(path.read_text()):
        found |= includes_of(ROOT / name.replace(".pb.h", ".proto"))
    return frozenset(found)


def tidy(source: Path, command: str, toolchain: bytes) -> bool:
    digest = hashlib.sha256(toolchain + command.replace(str(ROOT), "").encode())
    for path in sorted(includes_of(source)):
        digest.update(path.read_bytes())
    passed = TIDY_CACHE / digest.hexdigest()
    if passed.exists():
        return True
    # conda's g++ searches its own prefix without being told, so the compile commands leave it out.
    libraries = f"--extra-arg=-isystem{os.environ['CONDA_PREFIX']}/include"
    arguments = ["clang-tidy", "--quiet", "-p", str(BUILD), libraries, str(source)]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
        return False
    passed.touch()
    return True


def tidy_all() -> bool:
    print("lint: clang-tidy", flush=True)
    TIDY_CACHE.mkdir(parents=True, exist_ok=True)
    settings = [*project_files("*.clang-tidy"), "pixi.toml"]
    toolchain = b"".join(Path(name).read_bytes() for name in settings)
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    sources = [ROOT / name for name in project_files("*.cpp")]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return all(list(pool.map(lambda source: tidy(source, commands.get(source, ""), toolchain), sources)))


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev lint", description=__doc__)
    parser.add_argument("--fix", action="store_true", help="only reformat, and apply ruff's safe fixes")
    fix = parser.parse_args().fix
    formatted = project_files("*.cpp", "*.h", "*.proto")
    python = project_files("*.py")
    results = [
        succeeds("clang-format", *(["-i"] if fix else ["--dry-run", "--Werror"]), *formatted),
        succeeds("ruff", "format", *([] if fix else ["--check"]), *python),
        succeeds("ruff", "check", *(["--fix"] if fix else []), *python),
    ]
    if not fix:
        results += [
            succeeds("mypy", *(name for name in python if not name.startswith("test/"))),
            succeeds("shellcheck", "dev", ".ci/run"),
            tidy_all(),
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
