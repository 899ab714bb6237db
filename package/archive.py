"""Makes the archive: an installation with all of its libraries and an Open MPI, that runs from any folder."""

import platform
import shutil
import subprocess
from pathlib import Path

import elf
from elf import PREFIX
from licences import write_licences

ROOT = Path(__file__).resolve().parents[1]


def add_launcher(mpi: Path) -> list[Path]:
    """Returns the programs and plug-ins that it has copied."""
    code = [PREFIX / "bin" / name for name in ("mpirun", "prte", "prted")]
    code += PREFIX.glob("lib/pmix/*.so")
    for file in code:
        elf.copy(file, mpi / file.relative_to(PREFIX))
    (mpi / "bin" / "prterun").symlink_to("prte")
    for pattern in (
        "share/openmpi/help-*",
        "share/pmix/help-*",
        "share/prte/help-*",
        "etc/*-mca-params.conf",
    ):
        for file in PREFIX.glob(pattern):
            (mpi / file.relative_to(PREFIX)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, mpi / file.relative_to(PREFIX))
    shutil.copy(PREFIX / "etc" / "prte-default-hostfile", mpi / "etc")
    return code


def bundle(top: Path) -> None:
    # MPI's libraries have a folder of their own, so that they do not replace the MPI of a user's program.
    lib, mpi = top / "lib", top / "libexec" / "mpi"
    mpi_module = lib / "libzrun_mpi.so"
    ours = elf.files_in(top)
    general = elf.needed_libraries(file for file in ours if file != mpi_module)
    launcher = add_launcher(mpi)
    everything = elf.needed_libraries([mpi_module, *launcher]) | general
    for name, file in everything.items():
        elf.copy(file, (lib if name in general else mpi / "lib") / name)

    for file in elf.files_in(top):
        uses_mpi = file == mpi_module or file.is_relative_to(mpi)
        # Prefer the cluster's own Open MPI, if LD_LIBRARY_PATH has one.
        elf.search_in(file, [mpi / "lib", lib] if uses_mpi else [lib], before_environment=file != mpi_module)

    certificates = PREFIX / "ssl" / "cacert.pem"
    shutil.copy(certificates, lib)
    shutil.copy(ROOT / "package" / "mpirun.sh", top / "bin" / "mpirun")
    write_licences([*everything.values(), *launcher, certificates], top / "share" / "licenses")


def make_archive(build: Path, version: str, scratch: Path, output: Path) -> Path:
    top = scratch / f"zrun-{version}-linux-{platform.machine()}"
    subprocess.run(["cmake", "--install", build, "--prefix", top], check=True, stdout=subprocess.DEVNULL)
    bundle(top)
    shutil.copy(ROOT / "README.md", top)
    shutil.copytree(ROOT / "docs", top / "docs")
    archive = output / f"{top.name}.tar.gz"
    subprocess.run(["tar", "--owner=0", "--group=0", "-czf", archive, "-C", scratch, top.name], check=True)
    return archive
