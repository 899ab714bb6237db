"""Packs what ./dev has built into dist/gpu-kit/, for bench/gpu/run on a machine that can install nothing."""

import hashlib
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path

import archive
import elf
import portable_wheel
from archive import ROOT

BUILD = ROOT / "build"
CACHE = BUILD / "gpu-kit-cache"
OUTPUT = ROOT / "dist" / "gpu-kit"
MAX_FILE_BYTES = 48 * 2**20
# Apache Arrow alone would fill the file, and no check links against the C++ libraries.
LEFT_OUT = ("include", "lib/cmake", "lib/libzrun.so*", "lib/libzrun_hub.so*", "lib/libzrun_parquet.so")


def install(top: Path, *options: str) -> None:
    command: list[str | Path] = ["cmake", "--install", BUILD, "--prefix", top, *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def tar_members(top: Path, paths: Iterable[Path]) -> bytes:
    """A tar archive without its end, so that another can follow. Equal files give equal bytes."""
    blocks = []
    for path in paths:
        member = tarfile.TarInfo(str(path.relative_to(top.parent)))
        contents = b""
        if path.is_symlink():
            member.type, member.linkname = tarfile.SYMTYPE, str(path.readlink())
        else:
            contents = path.read_bytes()
            member.size, member.mode = len(contents), path.stat().st_mode & 0o755
        blocks += [member.tobuf(), contents, bytes(-len(contents) % tarfile.BLOCKSIZE)]
    return b"".join(blocks)


def compress(contents: bytes, preset: int) -> bytes:
    command = ["xz", "--threads=0", "--x86", f"--lzma2=preset={preset}"]
    return subprocess.run(command, input=contents, stdout=subprocess.PIPE, check=True).stdout


def compress_once(name: str, contents: bytes) -> bytes:
    cached = CACHE / f"{name}-{hashlib.sha256(contents).hexdigest()}.xz"
    if not cached.exists():
        CACHE.mkdir(exist_ok=True)
        for stale in CACHE.glob(f"{name}-*"):
            stale.unlink()
        draft = cached.with_suffix(".draft")
        draft.write_bytes(compress(contents, preset=6))
        draft.rename(cached)
    return cached.read_bytes()


def pack(top: Path, own_files: set[Path]) -> None:
    """The libraries are most of the bytes and rarely change, so they are an xz stream of their own."""
    revision = elf.output_of("git", "-C", ROOT, "describe", "--always", "--dirty")
    (top / "REVISION").write_text(revision)
    own_files = own_files | {top / "REVISION"}
    paths = sorted(path for path in top.rglob("*") if path.is_symlink() or path.is_file())
    libraries = compress_once(top.name, tar_members(top, (path for path in paths if path not in own_files)))
    own = tar_members(top, (path for path in paths if path in own_files)) + bytes(2 * tarfile.BLOCKSIZE)
    packed = libraries + compress(own, preset=6)
    file = OUTPUT / f"{top.name}.tar.xz"
    if len(packed) > MAX_FILE_BYTES:
        raise SystemExit(
            f"{file.name} would have {len(packed) / 2**20:.1f} MiB, and the limit is {MAX_FILE_BYTES >> 20}; "
            "leave more out in package/gpu_kit.py"
        )
    file.write_bytes(packed)
    print(f"{file.relative_to(ROOT)}  {len(packed) / 2**20:.1f} MiB")


def pack_programs(scratch: Path) -> None:
    top = scratch / "programs"
    install(top)
    install(top, "--component", "gpu_kit")
    for path in [path for pattern in LEFT_OUT for path in top.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    own_files = set(top.rglob("*"))
    archive.bundle(top)
    pack(top, own_files)


def pack_python(scratch: Path) -> None:
    top = scratch / "python"
    install(top, "--component", "python")
    own_files = set(top.rglob("*"))
    portable_wheel.bundle(top, scratch, licences=top / "licenses")
    pack(top, own_files)


def main() -> None:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    OUTPUT.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        pack_programs(Path(scratch))
        pack_python(Path(scratch))


if __name__ == "__main__":
    main()
