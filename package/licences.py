"""Collects the licences of what a package bundles, from conda's records."""

import json
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from elf import PREFIX

# Their code is compiled into ours, so no file of theirs is copied.
COMPILED_IN = {"cli11", "libboost-headers", "nanobind", "nlohmann_json"}
INTRODUCTION = """\
Besides zrun, this package holds files or code of these conda-forge packages. Each package's licence is in
the folder of its name, and its recipe at https://github.com/conda-forge names its sources.

A build for GPUs also holds NVIDIA's CUDA runtime, under the CUDA Toolkit's licence:
https://docs.nvidia.com/cuda/eula/

"""


Record = dict[str, Any]


def records_in(prefix: Path) -> list[Record]:
    return [json.loads(path.read_text()) for path in prefix.glob("conda-meta/*.json")]


def licence_folder(record: Record) -> Path:
    unpacked = Path(record["extracted_package_dir"])
    if not unpacked.exists():
        raise SystemExit(f"{record['name']}'s licence was in {unpacked}; run 'pixi reinstall --all'")
    return unpacked / "info" / "licenses"


def copy_licence(record: Record, folder: Path) -> None:
    if "GCC-exception" not in record["license"]:
        shutil.copytree(licence_folder(record), folder)
        return
    # GCC's libraries bring only their exception to the GPL. The linker's package has the rest.
    [linker] = (other for other in records_in(PREFIX) if other["name"].startswith("ld_impl"))
    folder.mkdir()
    shutil.copy(licence_folder(linker) / "COPYING3", folder)
    shutil.copy(PREFIX / "share" / "licenses" / "gcc-libs" / "RUNTIME.LIBRARY.EXCEPTION", folder)


def write_licences(bundled: Iterable[Path], folder: Path) -> None:
    files = {str(file.resolve().relative_to(PREFIX)) for file in bundled}
    owners = [record for record in records_in(PREFIX) if files.intersection(record["files"])]
    if unowned := files.difference(*(record["files"] for record in owners)):
        raise SystemExit(f"no conda package owns {', '.join(sorted(unowned))}, so the licence is unknown")
    installed = records_in(PREFIX) + records_in(Path(sys.prefix))
    owners += [record for record in installed if record["name"] in COMPILED_IN]

    folder.mkdir(parents=True, exist_ok=True)
    for record in owners:
        copy_licence(record, folder / record["name"])
    rows = sorted("{name} {version} {build}: {license}\n".format_map(record) for record in owners)
    (folder / "README").write_text(INTRODUCTION + "".join(rows))
