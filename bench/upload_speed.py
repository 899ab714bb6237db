"""Uploads the same files with zupload and with `hf upload` to the test hub, and compares what that costs."""

import argparse
import hashlib
import random
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from testhub import Hub, Settings
from upload_runs import HF, REPO, Cost, measure, received_bytes, write_file

CPU_TARGETS = {"xet": 0.6, "lfs": 0.6}
REQUESTS_TARGET = 2
EDIT_TARGET = 2
MIB = 1 << 20
WALL_TARGET = 0.5
SLOW_CONNECTION_TARGET_S = 3
CONNECTION_RATE = 12e6


@dataclass
class Files:
    folder: Path
    digests: dict[str, str]


@dataclass
class Uploader:
    program: str
    connection_rate: float | None = None
    slow_connection_factor: float | None = None


def make_files(folder: Path, count: int, size: int, kind: str) -> Files:
    folder.mkdir()
    names = [f"shard-{number}.safetensors" for number in range(count)]
    return Files(
        folder, {name: write_file(folder / name, size, kind, seed) for seed, name in enumerate(names)}
    )


def upload_to(hub: Hub, home: Path, program: str, files: Files, transport: str) -> Cost:
    command = {
        "zupload": ["zupload", str(files.folder), REPO],
        "hf": [HF, "upload", REPO, str(files.folder), "."],
    }[program]
    cost = measure(command, hub.client_environment(home, xet=transport == "xet"))
    if cost.status != 0 or hub.files(REPO) != files.digests:
        raise SystemExit(f"{program} failed:\n{cost.output}")
    if any(bool(hub.xet_hash(REPO, name)) != (transport == "xet") for name in files.digests):
        raise SystemExit(f"{program} did not use {transport}")
    return cost


def upload(uploader: Uploader, files: Files, transport: str) -> Cost:
    settings = Settings(
        discard=True,
        connection_rate=uploader.connection_rate,
        slow_connection_factor=uploader.slow_connection_factor,
    )
    with tempfile.TemporaryDirectory() as scratch, Hub(Path(scratch) / "hub", settings) as hub:
        return upload_to(hub, Path(scratch) / "home", uploader.program, files, transport)


def count_requests(program: str, files: Files, transport: str) -> float:
    with tempfile.TemporaryDirectory() as scratch, Hub(Path(scratch) / "hub") as hub:
        upload_to(hub, Path(scratch) / "home", program, files, transport)
        return len(hub.requests)


def megabytes_for_edits(program: str, seed: int) -> float:
    """Uploads a file, overwrites ten places in it, and uploads it again from the same machine."""
    with tempfile.TemporaryDirectory() as scratch, Hub(Path(scratch) / "hub") as hub:
        files = make_files(Path(scratch) / "files", 1, 200 * MIB, "noise")
        upload_to(hub, Path(scratch) / "home", program, files, "xet")
        (name,) = files.digests
        generator = random.Random(seed)
        with (files.folder / name).open("r+b") as file:
            for tenth in range(10):
                file.seek(tenth * 20 * MIB + generator.randrange(19 * MIB))
                file.write(generator.randbytes(MIB))
            file.seek(0)
            files.digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
        hub.requests.clear()
        upload_to(hub, Path(scratch) / "home", program, files, "xet")
        return received_bytes(hub) / 1e6


def alternate(uploaders: list[Uploader], files: Files, transport: str, repeats: int) -> list[list[Cost]]:
    rounds = [[upload(uploader, files, transport) for uploader in uploaders] for _ in range(repeats)]
    return [list(costs) for costs in zip(*rounds, strict=True)]


def summary(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def report(label: str, ours: list[float], theirs: list[float], figure: float, target: float) -> bool:
    verdict = "met" if figure <= target else "MISSED"
    print(
        f"{label:34} {summary(ours):>23} {summary(theirs):>23}{figure:8.2f}{target:8}  {verdict}", flush=True
    )
    return figure <= target


def report_ratio(label: str, ours: list[float], theirs: list[float], target: float) -> bool:
    return report(label, ours, theirs, statistics.median(ours) / statistics.median(theirs), target)


def compare_cpu(scratch: Path, repeats: int) -> list[bool]:
    print(f"{'CPU seconds for 1 GB':34}{'zupload':>24}{'hf upload':>24}{'ratio':>8}{'target':>8}")
    results = []
    for kind, transports in {"noise": ["xet", "lfs"], "bf16": ["xet"]}.items():
        files = make_files(scratch / kind, 1, 10**9, kind)
        for transport in transports:
            uploaders = alternate([Uploader("zupload"), Uploader("hf")], files, transport, repeats)
            ours, theirs = ([cost.cpu_s for cost in costs] for costs in uploaders)
            results.append(report_ratio(f"  {transport}, {kind}", ours, theirs, CPU_TARGETS[transport]))
            peaks = (f"{max(cost.peak_bytes for cost in costs) / 1e6:.0f}" for costs in uploaders)
            print(f"{'    peak MB':34}" + "".join(f"{peak:>24}" for peak in peaks))
    return results


def compare_wall(scratch: Path, repeats: int) -> list[bool]:
    files = make_files(scratch / "five", 5, 64 * 10**6, "noise")
    uploaders = [
        Uploader("zupload", CONNECTION_RATE),
        Uploader("hf", CONNECTION_RATE),
        Uploader("zupload", CONNECTION_RATE, 10),
    ]
    seconds = {
        transport: [
            [cost.wall_s for cost in costs] for costs in alternate(uploaders, files, transport, repeats)
        ]
        for transport in CPU_TARGETS
    }
    print(
        f"\n{'Seconds for 5 x 64 MB at 12 MB/s':34}{'zupload':>24}{'hf upload':>24}{'ratio':>8}{'target':>8}"
    )
    results = [
        report_ratio(f"  {name}", ours, theirs, WALL_TARGET) for name, (ours, theirs, _) in seconds.items()
    ]
    print(f"\n{'One connection 10 times slower':34}{'with it':>24}{'without':>24}{'extra':>8}{'target':>8}")
    for name, (even, _, uneven) in seconds.items():
        extra_s = statistics.median(uneven) - statistics.median(even)
        results.append(report(f"  {name}", uneven, even, extra_s, SLOW_CONNECTION_TARGET_S))
    return results


def compare_traffic(scratch: Path, repeats: int) -> list[bool]:
    print(f"\n{'Traffic':34}{'zupload':>24}{'hf upload':>24}{'ratio':>8}{'target':>8}")
    files = make_files(scratch / "small", 500, 100_000, "noise")
    programs, results = ("zupload", "hf"), []
    for transport in CPU_TARGETS:
        ours, theirs = ([count_requests(name, files, transport) for _ in range(repeats)] for name in programs)
        results.append(report_ratio(f"  requests, 500 x 100 kB, {transport}", ours, theirs, REQUESTS_TARGET))
    ours, theirs = ([megabytes_for_edits(name, seed) for seed in range(repeats)] for name in programs)
    return [*results, report_ratio("  MB, ten 1 MiB edits of 200 MiB", ours, theirs, EDIT_TARGET)]


def main() -> int:
    comparisons = {"cpu": compare_cpu, "wall": compare_wall, "traffic": compare_traffic}
    parser = argparse.ArgumentParser(prog="./dev bench upload", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each program, which alternate")
    parser.add_argument("--only", choices=comparisons, help="run one of the comparisons")
    options = parser.parse_args()
    chosen = [compare for name, compare in comparisons.items() if options.only in (None, name)]
    with tempfile.TemporaryDirectory() as scratch:
        results = [met for compare in chosen for met in compare(Path(scratch), options.repeats)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
