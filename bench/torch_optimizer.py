"""Trains one PyTorch model under ZeroAdamW and under DeepSpeed stage 2, and compares speed and memory."""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from workloads import LOSS_TOLERANCE, ONE_THREAD, RANKS, SMALL, SMOLLM2, Workload

STEP_RATIO_TARGET = 4
PEER = "DeepSpeed"
WORKLOADS = {"15.7M": Workload(SMALL, timed_steps=12), "135M": Workload(SMOLLM2, timed_steps=3)}


@dataclass
class Run:
    tokens: int  # In one step.
    losses: list[float]
    seconds: list[float]  # Of the timed steps.
    step_seconds: list[float]
    peak_bytes: int

    def figures(self) -> tuple[float, float, float]:
        rate = self.tokens / statistics.mean(self.seconds)
        return rate, 1000 * statistics.mean(self.step_seconds), self.peak_bytes / 2**20


def launch(trainer: str, work: Workload) -> Run:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={port}", f"--nproc-per-node={RANKS}"]
    launcher = ["mpirun", "-np", str(RANKS), sys.executable] if trainer.endswith("mpirun") else torchrun
    with tempfile.TemporaryDirectory() as folder:
        given = json.dumps(asdict(work) | {"deepspeed": trainer == PEER, "folder": folder})
        command = [*launcher, str(Path(__file__).with_name("torch_optimizer_rank.py")), given]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            sys.exit(result.stderr)
        ranks = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))]

    def across_ranks(field: str) -> list[tuple[float, ...]]:
        return list(zip(*(rank[field] for rank in ranks), strict=True))

    # The shortest optimizer step is that of the last rank to arrive, which waited for no other rank.
    return Run(
        work.step_tokens,
        list(map(statistics.mean, across_ranks("losses"))),
        list(map(statistics.mean, across_ranks("seconds")))[work.warmup_steps :],
        list(map(min, across_ranks("step_seconds")))[work.warmup_steps :],
        max(rank["peak_bytes"] for rank in ranks),
    )


def report(runs: dict[str, list[Run]]) -> bool:
    def medians(trainer: str) -> list[float]:
        return [statistics.median(column) for column in zip(*map(Run.figures, runs[trainer]), strict=True)]

    peer_rate, peer_step_ms, peer_mib = medians(PEER)
    verdicts = {}
    print(f"{'':21}{'tokens/s':>9}{'range':>16}{'ratio':>7}{'step, ms':>10}{'speedup':>9}", end="")
    print(f"{'peak, MiB':>11}{'share':>7}{'loss gap':>10}")
    for trainer, repeats in runs.items():
        rate, step_ms, mib = medians(trainer)
        rates = [run.figures()[0] for run in repeats]
        pairs = (pair for run in repeats for pair in zip(run.losses, runs[PEER][0].losses, strict=True))
        gap = max(abs(got / want - 1) for got, want in pairs)
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(f"{trainer:21}{rate:9,.0f}{spread:>16}{rate / peer_rate:7.2f}{step_ms:10.1f}", end="")
        print(f"{peer_step_ms / step_ms:9.1f}{mib:11,.0f}{mib / peer_mib:7.2f}{gap:10.0e}")
        if trainer != PEER:
            checks = {
                "speed": rate >= peer_rate,
                "memory": mib < peer_mib,
                "step": STEP_RATIO_TARGET * step_ms <= peer_step_ms,
                "losses": gap <= LOSS_TOLERANCE,
            }
            verdicts[trainer] = [name for name, holds in checks.items() if not holds]
    print(
        f"targets: DeepSpeed's speed, less memory, a step {STEP_RATIO_TARGET} times as fast, the same losses"
    )
    for trainer, missed in verdicts.items():
        print(f"{trainer}: {'MISSED ' + ', '.join(missed) if missed else 'met'}")
    return not any(verdicts.values())


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench torch", description=__doc__)
    parser.add_argument("--shape", choices=WORKLOADS, default="15.7M")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each optimizer, which alternate")
    arguments = parser.parse_args()
    os.environ.update(ONE_THREAD | {"GLOO_SOCKET_IFNAME": "lo"})
    runs: dict[str, list[Run]] = {PEER: [], "ZeroAdamW, mpirun": [], "ZeroAdamW, torchrun": []}
    for repeat in range(arguments.repeats):
        print(f"run {repeat + 1} of {arguments.repeats}", file=sys.stderr)
        for trainer, results in runs.items():
            results.append(launch(trainer, WORKLOADS[arguments.shape]))
    return 0 if report(runs) else 1


if __name__ == "__main__":
    sys.exit(main())
