"""Checks and times zrun on this machine's first GPU, with the files that './dev gpu-kit' has made."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import machine
from parts import PARTS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
REPORT_VERSION = 1
LOG_TAIL_CHARACTERS = 6000
REHEARSAL_TIMEOUT_SECONDS = 600


class Report:
    """One JSON file, which grows by an entry for each item and is valid at every moment."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: list[dict[str, Any]] = []
        try:
            if path.exists():
                self.entries = list(json.loads(path.read_bytes())["items"])
            path.parent.mkdir(parents=True, exist_ok=True)
            self._write()
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise machine.UnusableError(f"cannot add to {path} ({error}); name another --report") from None

    def append(self, entry: dict[str, Any]) -> None:
        self.entries.append(entry)
        self._write()

    def _write(self) -> None:
        draft = self.path.with_name(f"{self.path.name}.draft")
        draft.write_text(json.dumps({"format_version": REPORT_VERSION, "items": self.entries}, indent=1))
        draft.replace(self.path)


def prepare(options: argparse.Namespace, scratch: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """The items' environment, and what the report says about the machine and the build."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}

    def put_first(variable: str, folders: list[Path]) -> None:
        paths = [*map(str, folders), environment.get(variable)]
        environment[variable] = os.pathsep.join(filter(None, paths))

    if options.rehearse:
        environment.setdefault("ZRUN", str(ROOT / "build" / "test" / "emulated_zrun"))
        environment["TIME_FAST_PATHS"] = str(Path(environment["ZRUN"]).with_name("emulated_time_fast_paths"))
        if not Path(environment["ZRUN"]).exists():
            raise machine.UnusableError(f"{environment['ZRUN']} is missing; './dev test cuda' builds it")
        put_first("PYTHONPATH", [ROOT / "build" / "python"])
        return environment, {"gpu": {"name": "emulated"}}
    gpu = machine.describe_gpu()
    top = machine.unpack(options.kit / f"{PARTS[options.part].kit_file}.tar.xz", scratch)
    environment["ZRUN"] = str(top / "bin" / "zrun")
    environment["TIME_FAST_PATHS"] = str(top / "bin" / "time_fast_paths")
    put_first("PYTHONPATH", [top])
    put_first("LD_LIBRARY_PATH", machine.library_folders())
    return environment, {"gpu": gpu, "revision": (top / "REVISION").read_text().strip()}


def run_item(command: list[str], folder: Path, environment: dict[str, str], timeout: float) -> dict[str, Any]:
    """The item writes result.json as it goes, so its figures survive a crash."""
    folder.mkdir()
    log_file, result_file = folder / "log", folder / "result.json"
    with log_file.open("wb") as log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    try:
        ending = f"crashed with status {process.wait(timeout)}"
    except subprocess.TimeoutExpired:
        ending = f"did not end within {timeout:.0f} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Also the ranks that it has left behind.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
    result: dict[str, Any] = json.loads(result_file.read_text()) if result_file.exists() else {"figures": {}}
    if "verdict" not in result or process.returncode != 0:
        result |= {"verdict": "failed", "reason": ending}
    if result["verdict"] == "failed":
        result["log"] = log_file.read_text(errors="replace")[-LOG_TAIL_CHARACTERS:]
    return result


def print_entry(entry: dict[str, Any]) -> None:
    headline = [f"{name} {value:.6g}" for name, value in entry["figures"].items() if isinstance(value, float)]
    details = entry.get("reason") or ", ".join(headline)
    print(f"{entry['verdict']:8}{entry['item']:22}{entry['seconds']:5.0f} s  {details}", flush=True)


def run_part(options: argparse.Namespace) -> int:
    timeouts = PARTS[options.part].items
    deadline = time.monotonic()
    failures = 0
    with tempfile.TemporaryDirectory(prefix="zrun-gpu-kit-") as name:
        scratch = Path(name)
        environment, origin = prepare(options, scratch)
        report = Report(options.report)
        for item in dict.fromkeys(options.items or timeouts):
            start = time.monotonic()
            deadline += timeouts[item]
            # A hang must not use up all that the later items may need.
            allowed = min(max(deadline - start, 1), 2 * timeouts[item])
            timeout = REHEARSAL_TIMEOUT_SECONDS if options.rehearse else allowed
            size = "tiny" if options.rehearse else "real"
            command = [sys.executable, str(HERE / "item.py"), options.part, item, size]
            with tempfile.TemporaryDirectory(dir=scratch) as own:  # Its checkpoints would fill the disk.
                result = run_item(
                    command, Path(own) / item, environment | {"KIT_SHARED": name}, options.timeout or timeout
                )
            entry = {"part": options.part, "item": item, "seconds": round(time.monotonic() - start, 1)}
            entry |= result | origin | {"ended": datetime.now().astimezone().isoformat(timespec="seconds")}
            report.append(entry)
            print_entry(entry)
            failures += result["verdict"] == "failed"
    print(f"{options.part}: {failures} failed; the figures and the logs of failures are in {options.report}")
    return 1 if failures else 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/gpu/run", description=__doc__, allow_abbrev=False)
    parser.add_argument("part", nargs="?", choices=PARTS, metavar="PART", help="a part that --list shows")
    parser.add_argument("items", nargs="*", metavar="ITEM", help="only these items of the part")
    parser.add_argument("--list", action="store_true", help="print each part, its file and its time limit")
    parser.add_argument("--kit", type=Path, default=ROOT / "dist" / "gpu-kit", help="the kit's folder")
    parser.add_argument(
        "--report", type=Path, default=ROOT / "out" / "gpu-report.json", help="the results file"
    )
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="overrides each item's timeout")
    parser.add_argument("--rehearse", action="store_true", help="run at tiny sizes on the emulated GPU")
    options = parser.parse_intermixed_args()
    if not options.list and options.part is None:
        parser.error("name a part, or give --list")
    if options.timeout is not None and not 0 < options.timeout < 1e6:
        parser.error("--timeout takes a number of seconds above 0")
    if options.part and (unknown := set(options.items) - set(PARTS[options.part].items)):
        parser.error(
            f"{options.part} has no item {min(unknown)}; it has {', '.join(PARTS[options.part].items)}"
        )
    return options


def main() -> int:
    options = parse_arguments()
    if options.list:
        for name, part in PARTS.items():
            print(f"{name:13}{part.kit_file + '.tar.xz':17}{sum(part.items.values()):4} s  {part.summary}")
        return 0
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # The item must not outlive its runner.
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        return run_part(options)
    except machine.UnusableError as error:
        print(f"bench/gpu/run: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
