"""Holds the sources' #include lines against the table of folders in docs/architecture.md."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

PAGE = "docs/architecture.md"
PUBLIC = "include/zrun"
SOURCE_PATTERNS = ("*.cpp", "*.h", "*.cu", "*.cuh", "*.proto")
UNRESTRICTED = ("bench", "examples", "test")
INCLUDE = re.compile(r'\s*(?:#\s*include|import(?:\s+public)?)\s*([<"])([^>"]+)[>"]')
# Such as <vector> and <cstdint>: every other library's headers have a folder or an ending.
STANDARD_HEADER = re.compile(r"[a-z_]+")


class Vendor(NamedTuple):
    name: str
    headers: str  # A pattern for the start of their names.
    owners: tuple[str, ...]  # The starts of the paths that may include them.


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
    line: int
    name: str
    target: str | None  # The project's file, if it is one.


class TableError(Exception):
    pass


def read_table(page: str) -> dict[str, set[str]]:
    """The folders that each folder may include."""
    table = re.search(r"^\| *Folder *\| *Job *\| *Uses *\|\n\|[-| :]+\n((?:\|.*\n?)+)", page, re.MULTILINE)
    if table is None:
        raise TableError("it has no table with the columns Folder, Job and Uses; put that back")
    allowed: dict[str, set[str]] = {}
    for row in table[1].splitlines():
        cells = row.split("|")[1:-1]
        uses = {"core", PUBLIC}
        for entry in filter(None, (word.strip(" `/") for word in cells[-1].split(","))):
            name = entry.removesuffix(" and below")
            if entry in ("all of the above", "anything"):
                uses |= allowed.keys()
            elif name in allowed:
                uses |= {name} if name == entry else allowed[name]
            else:
                raise TableError(
                    f"the row of {cells[0].strip()} uses '{entry}'; name folders of earlier rows, so that "
                    "there is no cycle, or write 'all of the above' or 'FOLDER and below'"
                )
        for folder in re.findall(r"`([^`]+)/`", cells[0]):
            allowed[folder] = uses | {folder}
    return allowed


def folder_of(path: str) -> str:
    return PUBLIC if path.startswith(f"{PUBLIC}/") else path.split("/")[0]


def includes_in(path: str, sources: Mapping[str, str]) -> Iterator[Include]:
    for number, line in enumerate(sources[path].splitlines(), 1):
        if match := INCLUDE.match(line):
            name = match[2].replace(".pb.h", ".proto")
            roots = [posixpath.dirname(path), "", "include"] if match[1] == '"' else ["", "include"]
            places = (posixpath.normpath(posixpath.join(root, name)) for root in roots)
            yield Include(number, match[2], next((place for place in places if place in sources), None))


class Checker:
    def __init__(self, page: str, sources: Mapping[str, str]) -> None:
        self.allowed = read_table(page)
        self.includes = {path: list(includes_in(path, sources)) for path in sources}
        self.vendors_by_header: dict[str, set[Vendor]] = {}

    def vendors_behind(self, include: Include) -> set[Vendor]:
        """A header of the project's that includes a vendor's counts as that vendor's."""
        if include.target is None:
            return {vendor for vendor in VENDORS if re.match(vendor.headers, include.name)}
        if include.target not in self.vendors_by_header:
            found = self.vendors_by_header[include.target] = set()
            for inner in self.includes[include.target]:
                found |= self.vendors_behind(inner)
        return self.vendors_by_header[include.target]

    def fault_of(self, path: str, include: Include) -> str | None:
        own = folder_of(path)
        other = folder_of(include.target) if include.target else None
        if own == PUBLIC:
            if other == PUBLIC or (other is None and STANDARD_HEADER.fullmatch(include.name)):
                return None
            return (
                "is neither public nor of the C++ standard library, so an installation may lack it; declare "
                "the type without defining it, and include this where the class is implemented"
            )
        if other is not None and other not in self.allowed[own]:
            return (
                f"is of {other}/, which the row of {own}/ in {PAGE} does not list; move the shared code into "
                "a folder that both may use, or change the design and that row"
            )
        for vendor in sorted(self.vendors_behind(include)):
            if not path.startswith(vendor.owners):
                owners = " or ".join(f"{owner}*" for owner in vendor.owners)
                return f"brings in {vendor.name}; move the code that needs it into {owners}"
        return None

    def faults(self) -> Iterator[str]:
        without_row = set()
        for path, includes in sorted(self.includes.items()):
            folder = folder_of(path)
            if folder in UNRESTRICTED or folder in without_row:
                continue
            if folder not in self.allowed:
                without_row.add(folder)
                yield f"{path}:1: {folder}/ has no row in {PAGE}; add one, with its job and what it uses"
                continue
            for include in includes:
                if fault := self.fault_of(path, include):
                    yield f"{path}:{include.line}: {include.name} {fault}"


def find_faults(page: str, sources: Mapping[str, str]) -> list[str]:
    """`sources` holds the text of every source file, by its path from the repository's root."""
    try:
        return list(Checker(page, sources).faults())
    except TableError as error:
        return [f"{PAGE}: {error}"]
