"""Checks that at ten times the size, CPU time and memory grow no faster than the work."""

import argparse
import random
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import growth_inputs as inputs
from process_cost import Cost, cost_of
from testhub import Hub

FACTOR = 10
# A larger input meets more cache misses, and arrays that grow by doubling overshoot.
ALLOWANCE = 1.5
# A smaller increase over the fixed cost is noise, and is rounded up to these values.
NOISE_S = 0.02
NOISE_BYTES = 2e6
REPO = "bench/files"

Costs = Iterator[tuple[str, Cost]]


def measure(folder: Path, command: str, environment: dict[str, str] | None = None) -> Cost:
    cost = cost_of(command.split(), folder, environment)
    if " dropped " in cost.messages:
        sys.exit(f"{command}:\n{cost.messages}")
    return cost


def train(folder: Path) -> Costs:
    yield "", measure(folder, "zrun train.cfg")


def train_twice(folder: Path) -> Costs:
    yield from train(folder)
    yield ", cached", measure(folder, "zrun train.cfg --output_dir=out/again")


def train_and_preview(folder: Path) -> Costs:
    """A trivial job peaks in its step, which hides part of a small input's memory. A preview has no step."""
    yield from train(folder)
    yield ", preview", measure(folder, "zrun preview train.cfg --dataset_prepared_path=out/previewed")


def transfer(folder: Path) -> Costs:
    """The hub runs in this process, so its work does not count."""
    with Hub(folder / "out" / "hub") as hub:
        environment = hub.client_environment(folder / "out" / "home")
        yield ": upload", measure(folder, f"zupload files {REPO}", environment)
        yield ": pull", measure(folder, f"zckpt pull {REPO} out/pulled", environment)
    if not all((folder / "out" / "pulled" / path.name).exists() for path in (folder / "files").iterdir()):
        sys.exit("zckpt pull did not download all the files")


def model_commands(folder: Path) -> Costs:
    checkpoint = "out/run/checkpoint-1"
    lora = "--adapter=lora --lora_r=2 --lora_alpha=4 --lora_target_linear=true --output_dir=out/lora"
    commands = {
        "plan": "zrun plan train.cfg",
        "load, step, save": "zrun train.cfg",
        "resume, step, save": f"zrun train.cfg --resume_from_checkpoint={checkpoint} --max_steps=2",
        "train LoRA": f"zrun train.cfg {lora}",
        "merge": f"zrun merge train.cfg {lora}",
        "verify": f"zckpt verify {checkpoint}",
        "export": f"zckpt export {checkpoint} out/hf --format hf",
        "export for DeepSpeed": f"zckpt export {checkpoint} out/theirs --format deepspeed --ranks 4",
        "diff with that": f"zckpt diff {checkpoint} out/theirs",
    }
    for label, command in commands.items():
        yield f": {label}", measure(folder, command)


@dataclass
class Case:
    axis: str
    label: str
    size: int
    write: Callable[[Path, int], None]
    run: Callable[[Path], Costs] = train
    work: Callable[[int], float] = float
    smallest_size: int = 2


CASES = [
    Case("length", "tokens in a trained sample", 500, inputs.write_long_samples, work=inputs.flops_of_sample),
    Case("length", "words in a row of text", 400_000, inputs.write_long_text),
    Case("length", "letters in one word", 2_000_000, inputs.write_long_word, train_and_preview),
    Case("length", "turns in a chat", 100, inputs.write_long_chats),
    Case("dataset", "packed rows of ids", 200_000, inputs.write_id_rows, train_twice),
    Case("dataset", "packed rows of text", 20_000, inputs.write_text_rows),
    Case("dataset", "packed chats", 2000, inputs.write_chat_rows),
    Case("dataset", "words in a text file", 1_000_000, inputs.write_text_file),
    Case("files", "files in a dataset's folder", 2500, inputs.write_dataset_folder),
    Case("files", "files in data_files", 2500, inputs.write_listed_files),
    Case("files", "small files", 500, inputs.write_small_files, transfer),
    Case("files", "Xet files", 50, inputs.write_binary_files, transfer),
    Case("tensors", "layers", 300, inputs.write_deep_model, model_commands),
]


def lowest_costs(case: Case, repeats: int) -> dict[str, list[Cost]]:
    """Measures the smallest size, n and 10 n. The lowest cost counts, because noise only adds time."""
    sizes = [case.smallest_size, case.size, FACTOR * case.size]
    runs: dict[str, list[list[Cost]]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch) / str(size) for size in sizes]
        for folder, size in zip(folders, sizes, strict=True):
            folder.mkdir()
            case.write(folder, size)
        for _ in range(repeats):
            for index, folder in enumerate(folders):
                for part, cost in case.run(folder):
                    runs.setdefault(case.label + part, [[] for _ in sizes])[index].append(cost)
                shutil.rmtree(folder / "out")
    return {
        label: [Cost(min(c.cpu_s for c in costs), min(c.peak_bytes for c in costs)) for costs in by_size]
        for label, by_size in runs.items()
    }


def growth(values: list[float], noise: float = 0) -> float:
    fixed, small, large = values
    return max(large - fixed, noise) / max(small - fixed, noise)


def report(case: Case, label: str, costs: list[Cost]) -> bool:
    sizes = [case.smallest_size, case.size, FACTOR * case.size]
    work = growth([case.work(size) for size in sizes])
    time = growth([cost.cpu_s for cost in costs], NOISE_S)
    memory = growth([cost.peak_bytes for cost in costs], NOISE_BYTES)
    # Memory must follow the size, also where the work is quadratic.
    met = time <= ALLOWANCE * work and memory <= ALLOWANCE * growth([float(size) for size in sizes])
    seconds = "".join(f"{cost.cpu_s:7.2f}" for cost in costs)
    megabytes = "".join(f"{cost.peak_bytes / 1e6:6.0f}" for cost in costs)
    verdict = "" if met else "  MISSED"
    print(
        f"{label:30}{case.size:8}{work:6.1f}{seconds}{time:7.1f}  {megabytes}{memory:7.1f}{verdict}",
        flush=True,
    )
    return met


def main() -> int:
    axes = list(dict.fromkeys(case.axis for case in CASES))
    parser = argparse.ArgumentParser(prog="./dev bench growth", description=__doc__)
    parser.add_argument("--axis", action="append", choices=axes, help="default all")
    parser.add_argument(
        "--repeats", type=int, default=3, help="runs at each size, of which the cheapest counts"
    )
    arguments = parser.parse_args()
    random.seed(0)

    print(f"{'':44}{'CPU seconds':>28}{'peak resident MB':>27}")
    print(f"{'':30}{'n':>8}{'work':>6}{'fixed':>7}{'n':>7}{'10 n':>7}{'ratio':>7}", end="")
    print(f"{'fixed':>8}{'n':>6}{'10 n':>6}{'ratio':>7}")
    results = [
        report(case, label, costs)
        for case in CASES
        if case.axis in (arguments.axis or axes)
        for label, costs in lowest_costs(case, arguments.repeats).items()
    ]
    claim = f"above the fixed cost, time follows the work and memory the size, within {ALLOWANCE} times"
    print(f"{'met' if all(results) else 'MISSED'}: {claim}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
