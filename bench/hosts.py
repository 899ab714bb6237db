"""The ordered reduction across network namespaces on throttled links, and its calls at scale."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from network_hosts import Network
from throughput import Figure

ROOT = Path(__file__).resolve().parents[1]
LINK_BITS_PER_SECOND = 100_000_000
ROUNDS, STEPS, SEQUENCE_LEN = 4, 4, 8
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "vocab_size": 1024}
# With one name for all hosts, the ranks reduce by an all-to-all, as they do within a host.
IGNORING_HOSTS = ["env", "ZRUN_HOST=all"]


def plan(config: Path, *flags: str) -> Any:
    words = ["zrun", "plan", str(config), "--json", *flags]
    return json.loads(subprocess.check_output(words, cwd=ROOT))


def write_job(folder: Path, ranks: int) -> None:
    (folder / "model").mkdir()
    model = json.loads((ROOT / "examples" / "tiny-llama" / "config.json").read_text()) | SIZES
    (folder / "model" / "config.json").write_text(json.dumps(model))
    rows = [list(range(first, first + SEQUENCE_LEN)) for first in range(ranks * ROUNDS)]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    config = {
        "base_model": str(folder / "model"),
        "reinit_weights": True,
        "datasets": [{"path": "rows.jsonl"}],
        "device": "cpu",
        "threads": 1,
        "sequence_len": SEQUENCE_LEN,
        "global_batch_size": ranks * ROUNDS,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "output_dir": "out",
        "overwrite_output_dir": True,
    }
    (folder / "train.cfg").write_text(json.dumps(config))


def measure(
    network: Network, folder: Path, hosts: Sequence[int], prefix: Sequence[str]
) -> tuple[float, float]:
    """A step's seconds and the busiest host's bytes. A run of one step shows the start's and the end's."""
    counts = [network.sent_bytes()]
    for steps in (1, STEPS):
        command = network.mpirun(folder, [*prefix, "zrun", "train.cfg", f"--max_steps={steps}"], hosts)
        subprocess.run(command, check=True, capture_output=True)
        counts.append(network.sent_bytes())
    busiest = max((last - middle) - (middle - first) for first, middle, last in zip(*counts, strict=True))
    log = json.loads((folder / "out" / "trainer_state.json").read_text())["log_history"]
    rate = statistics.median(entry["tokens/train_per_sec_per_gpu"] for entry in log[1:STEPS])
    return ROUNDS * SEQUENCE_LEN / rate, busiest / (STEPS - 1)


def figures_of(hosts: Sequence[int], folder: Path) -> list[Figure]:
    write_job(folder, sum(hosts))
    planned = plan(folder / "train.cfg", f"--ranks={sum(hosts)}", f"--ranks-per-host={hosts[0]}")
    network = Network(folder)
    try:
        network.throttle(LINK_BITS_PER_SECOND)
        seconds, sent = measure(network, folder, hosts, [])
        plain_seconds, plain_sent = measure(network, folder, hosts, IGNORING_HOSTS)
    finally:
        network.close()
    gradients = ROUNDS * 4 * planned["trained_parameters"]
    return [
        Figure("seconds a step", seconds),
        Figure("speed over that of an all-to-all", plain_seconds / seconds, least=1.5),
        Figure("gradients that leave a host in a round", sent / gradients, most=2),
        Figure("the same with an all-to-all", plain_sent / gradients),
        Figure(
            "the plan's error in those bytes", abs(planned["network_bytes_per_host"] / sent - 1), most=0.1
        ),
    ]


def main() -> int:
    met = True
    for hosts in ((6, 6), (5, 5, 2)):
        with tempfile.TemporaryDirectory() as name:
            figures = figures_of(hosts, Path(name))
        print(
            f"hosts of {hosts} ranks, at {LINK_BITS_PER_SECOND / 1e6:.0f} Mbit/s",
            *figures,
            sep="\n",
            flush=True,
        )
        met &= all(figure.met for figure in figures)
    calls = plan(ROOT / "examples" / "plan-8b.cfg", "--ranks=1024")["reduction_calls_per_round"]
    figure = Figure("thousands of sends and receives in a round", calls / 1000, most=50)
    print("8B parameters on 128 hosts of 8 GPUs, by the plan", figure, sep="\n")
    return 0 if met and figure.met else 1


if __name__ == "__main__":
    sys.exit(main())
