"""Checks every #include against the USES lists in CMake, and looks for include cycles inside runtime/.

`./dev lint` runs this check. To run it alone: python .ci/dependencies.py
"""

import graphlib
import itertools
import posixpath
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

PUBLIC = "include/zrun"
SOURCE_PATTERNS = ("*.cpp", "*.h", "*.cu", "*.cuh", "*.proto")
UNRESTRICTED = ("bench/", "examples/", "package/", "test/")
# No two sub-folders below this folder may include each other, even within one library.
ACYCLIC = "runtime/"
INCLUDE = re.compile(r'\s*(?:#\s*include|import(?:\s+public)?)\s*([<"])([^>"]+)[>"]')
# Such as <vector> and <cstdint>. The headers of every other library have a folder or a file extension.
STANDARD_HEADER = re.compile(r"[a-z_]+")
LIBRARY = re.compile(r"^\s*zrun_add_folder\(\s*(\w+)([^)]*)\)", re.MULTILINE)
USES = re.compile(r"\bUSES\b(.*?)(?:\b(?:OWN_HEADERS|SOURCES|PUBLIC|PRIVATE)\b|\Z)", re.DOTALL)


class Vendor(NamedTuple):
    name: str
    headers: str  # A pattern for the start of the headers' names.
    owners: tuple[str, ...]  # The prefixes of the paths that may include them.


VENDORS = (
    Vendor("CUDA", r"cuda|nvtx|nvml|vector_types|driver_types|mma\.h|cub/", ("compute/cuda/", "comm/nccl_")),
    Vendor("cuBLASLt", r"cublas", ("compute/cuda/",)),
    Vendor("NCCL", r"nccl", ("comm/",)),
    Vendor("MPI", r"mpi(-ext)?\.h", ("comm/",)),
    Vendor("oneDNN", r"dnnl|oneapi/dnnl", ("compute/cpu/",)),
    Vendor("Highway", r"hwy/", ("compute/cpu/", "hub_upload/xet/")),
    Vendor("curl", r"curl/", ("hub_upload/",)),
)


class Include(NamedTuple):
    path: str
    line: int
    name: str
    target: str | None  # The included file, if it belongs to the project.

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.name}"


class UsesError(Exception):
    pass


def find_cycle(graph: Mapping[str, set[str]]) -> list[str]:
    """Returns a path along the edges that ends where it starts, or an empty list."""
    try:
        graphlib.TopologicalSorter({node: sorted(graph[node]) for node in sorted(graph)}).prepare()
    except graphlib.CycleError as error:
        return list(reversed(error.args[1]))
    return []


def read_uses(files: Mapping[str, str]) -> dict[str, set[str]]:
    """Maps each library's folder to the other folders that it may include.

    If one CMakeLists.txt declares several libraries, its folder may include what any of them uses.
    """
    folders = {"proto": "proto"}  # It holds generated code, so zrun_add_folder does not declare it.
    names: dict[str, set[str]] = defaultdict(set, proto=set())
    for path, text in files.items():
        if posixpath.basename(path) == "CMakeLists.txt":
            for library, arguments in LIBRARY.findall(re.sub("#.*", "", text)):
                folders[library] = posixpath.dirname(path)
                names[folders[library]].update(*map(str.split, USES.findall(arguments)))
    for folder, used in names.items():
        if unknown := used - folders.keys():
            raise UsesError(
                f"{folder}/CMakeLists.txt: USES lists '{min(unknown)}', which no zrun_add_folder declares; "
                "write the library's name out, without a variable"
            )
    uses = {folder: {folders[name] for name in used} - {folder} for folder, used in names.items()}
    # CMake accepts a cycle among static libraries.
    if cycle := find_cycle(uses):
        raise UsesError(
            f"{cycle[0]}/CMakeLists.txt: the USES lists form the cycle {' -> '.join(cycle)}; "
            "move the shared code into a library below all of them"
        )
    # The bindings are a nanobind module. They may use every library, but not the programs.
    return uses | {"python": {folder for folder in uses if folder.split("/")[0] != "cli"}}


def includes_in(path: str, files: Mapping[str, str]) -> Iterator[Include]:
    for number, line in enumerate(files[path].splitlines(), 1):
        if match := INCLUDE.match(line):
            name = match[2].replace(".pb.h", ".proto")
            roots = [posixpath.dirname(path), "", "include"] if match[1] == '"' else ["", "include"]
            places = (posixpath.normpath(posixpath.join(root, name)) for root in roots)
            yield Include(path, number, match[2], next((place for place in places if place in files), None))


class Checker:
    def __init__(self, files: Mapping[str, str]) -> None:
        self.uses = read_uses(files)
        sources = sorted(path for path in files if not path.endswith("CMakeLists.txt"))
        self.includes = {path: list(includes_in(path, files)) for path in sources}
        self.vendors_by_header: dict[str, set[Vendor]] = {}

    def library_of(self, path: str) -> str | None:
        """The innermost folder around the file that declares a library."""
        around = (folder for folder in (*self.uses, PUBLIC) if path.startswith(f"{folder}/"))
        return max(around, key=len, default=None)

    def vendors_behind(self, include: Include) -> set[Vendor]:
        """A header of the project that includes a vendor's header counts as that vendor's."""
        if include.target is None:
            return {vendor for vendor in VENDORS if re.match(vendor.headers, include.name)}
        if include.target not in self.vendors_by_header:
            found = self.vendors_by_header[include.target] = set()
            for inner in self.includes[include.target]:
                found |= self.vendors_behind(inner)
        return self.vendors_by_header[include.target]

    def error_in(self, own: str, include: Include) -> str | None:
        other = include.target and (self.library_of(include.target) or posixpath.dirname(include.target))
        if own == PUBLIC:
            if other == PUBLIC or (other is None and STANDARD_HEADER.fullmatch(include.name)):
                return None
            return (
                "is neither a public nor a standard header, so an installation may lack it; forward-declare "
                "the type, and include this header where the class is implemented"
            )
        if other not in (None, own, PUBLIC, *self.uses[own]):
            return (
                f"belongs to {other}/, which USES in {own}/CMakeLists.txt does not list; move the shared "
                "code into a library that both may use, or add that library to USES"
            )
        for vendor in sorted(self.vendors_behind(include)):
            if not include.path.startswith(vendor.owners):
                owners = " or ".join(f"{owner}*" for owner in vendor.owners)
                return f"brings in {vendor.name}; move the code that needs it into {owners}"
        return None

    def forbidden_includes(self) -> Iterator[str]:
        for path, includes in self.includes.items():
            if path.startswith(UNRESTRICTED):
                continue
            own = self.library_of(path)
            if own is None:
                yield f"{path}:1: the file is in no library; declare its folder with zrun_add_folder"
                continue
            for include in includes:
                if error := self.error_in(own, include):
                    yield f"{include} {error}"

    def cycles(self) -> Iterator[str]:
        """Reports each cycle at its edge with the fewest includes, which is usually the one to remove."""
        edges: dict[tuple[str, str], list[Include]] = defaultdict(list)
        graph: dict[str, set[str]] = defaultdict(set)
        for include in itertools.chain(*self.includes.values()):
            if include.target and include.path.startswith(ACYCLIC):
                source, target = posixpath.dirname(include.path), posixpath.dirname(include.target)
                # Between libraries, USES already allows one direction only.
                if source != target and self.library_of(include.path) == self.library_of(include.target):
                    edges[source, target].append(include)
                    graph[source].add(target)
        while cycle := find_cycle(graph):
            source, target = min(itertools.pairwise(cycle), key=lambda edge: len(edges[edge]))
            graph[source].remove(target)
            for include in edges[source, target]:
                yield (
                    f"{include} closes the include cycle {' -> '.join(cycle)}; "
                    "move code so that these folders depend on each other in one direction only"
                )


def find_errors(files: Mapping[str, str]) -> list[str]:
    """`files` holds the text of every source file and CMakeLists.txt, by path from the repository's root."""
    try:
        checker = Checker(files)
    except UsesError as error:
        return [str(error)]
    return [*checker.forbidden_includes(), *checker.cycles()]


def project_files(*patterns: str) -> list[str]:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *patterns]
    return [name for name in subprocess.check_output(listing, text=True).splitlines() if Path(name).exists()]


def main() -> int:
    paths = project_files(*SOURCE_PATTERNS, "*CMakeLists.txt")
    errors = find_errors({path: Path(path).read_text() for path in paths})
    for error in errors:
        print(error, flush=True)
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
