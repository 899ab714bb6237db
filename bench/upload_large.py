"""Uploads one very large file to the test hub over each transport, and kills zupload twice on the way."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import hf_xet
from testhub import Hub, Settings
from upload_runs import BULK, REPO, measure, received_bytes, write_file

MEMORY_TARGET_BYTES = 256e6
RESENT_TARGET_BYTES = 256e6
KILLS = 2


def has_received(hub: Hub, wanted_bytes: float) -> bool:
    return received_bytes(hub) >= wanted_bytes


def survives(path: Path, digest: str, transport: str, connection_rate: float) -> bool:
    size = path.stat().st_size
    settings = Settings(discard=True, connection_rate=connection_rate)
    with tempfile.TemporaryDirectory() as scratch, Hub(Path(scratch) / "hub", settings) as hub:
        environment = hub.client_environment(Path(scratch) / "home", xet=transport == "xet")
        costs = []
        for run in range(1, KILLS + 2):
            kill_at_bytes = size * run / (KILLS + 1) if run <= KILLS else float("inf")
            cost = measure(
                ["zupload", str(path), REPO], environment, partial(has_received, hub, kill_at_bytes)
            )
            if cost.status != (-9 if run <= KILLS else 0):
                raise SystemExit(f"zupload exited with status {cost.status}:\n{cost.output}")
            kept = next((line for line in cost.output.splitlines() if "earlier run" in line), "")
            print(
                f"{transport} run {run}: {cost.wall_s:.0f} s, peak {cost.peak_bytes / 1e6:.0f} MB  {kept}",
                flush=True,
            )
            costs.append(cost)

        # The hub has checked every Xet hash, or else the SHA-256, of what it discarded.
        if transport == "xet":
            is_verified = hub.xet_hash(REPO, path.name) == hf_xet.hash_files([str(path)])[0].hash
        else:
            is_verified = digest not in hub.unverified
        is_intact = is_verified and hub.files(REPO) == {path.name: digest} and not hub.violations
        resent_bytes = received_bytes(hub) - size  # With the xorbs' headers, which are 0.012%.
        parts = sum(request.kind in BULK for request in hub.requests)
    peak_bytes = max(cost.peak_bytes for cost in costs)
    passed = is_intact and peak_bytes <= MEMORY_TARGET_BYTES and resent_bytes <= KILLS * RESENT_TARGET_BYTES
    print(
        f"{'met' if passed else 'MISSED'}: {transport}, {'verified' if is_intact else 'NOT VERIFIED'}, "
        f"{parts:,} requests, {resent_bytes / 1e6:.0f} MB sent twice in {KILLS} kills, "
        f"peak {peak_bytes / 1e6:.0f} MB, {sum(cost.cpu_s for cost in costs):.0f} CPU seconds"
    )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench large", description=__doc__)
    parser.add_argument(
        "--gigabytes", type=float, default=22.2, help="the file's size; TMPDIR needs that much space"
    )
    parser.add_argument(
        "--connection-rate", type=float, default=24e6, help="bytes a second on each connection"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "optim_states.safetensors"
        digest = write_file(path, round(arguments.gigabytes * 1000) * 10**6, "noise", seed=0)
        results = [
            survives(path, digest, transport, arguments.connection_rate) for transport in ("xet", "lfs")
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
