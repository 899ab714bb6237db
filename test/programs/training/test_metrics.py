"""What a run shows of itself: the log's figures, TensorBoard's events and the trace."""

import itertools
import json
from collections import defaultdict

import pytest
from harness import TINY_LLAMA, Job, logged, write_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


@pytest.fixture
def job(tmp_path):
    return Job(
        tmp_path,
        base_model=TINY_LLAMA,
        reinit_weights=True,
        datasets=[{"path": write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(32))}] * 20)}],
        sequence_len=32,
        val_set_size=2,
        global_batch_size=4,
        max_steps=4,
        warmup_steps=2,
        save_steps=2,
    )


def test_tensorboard_reads_every_figure_of_the_log(job):
    output = job.train(2, use_tensorboard=True)
    [folder] = (output / "runs").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    want = defaultdict(list)
    for entry in json.loads((output / "trainer_state.json").read_text())["log_history"]:
        for key in entry.keys() - {"step"}:
            tag = key.replace("eval_", "eval/") if key.startswith("eval_") else f"train/{key}"
            want[tag].append((entry["step"], pytest.approx(entry[key], rel=1e-6)))
    assert {"train/loss", "train/grad_norm", "train/learning_rate", "train/epoch", "eval/loss"} < want.keys()
    assert {
        tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    } == want


def test_logs_that_cannot_be_written_do_not_end_the_run(job):
    (job.folder / "out" / "profile.json" / "mine").mkdir(parents=True)
    (job.folder / "out" / "runs").touch()
    result = job.launch(1, "--profile", use_tensorboard=True)
    assert result.returncode == 0
    assert result.stderr.count("warning: TensorBoard") == result.stderr.count("warning: the profile") == 1


def test_memory_and_utilisation(job):
    output = job.train(2, sequence_len=8192)
    planned = json.loads(job.launch(1, "plan", "--json", ranks=2, sequence_len=8192).stdout)
    assert logged(output, "memory/max_allocated (GiB)") == [round(planned["peak_bytes"] / 2**30, 2)] * 4
    assert all(0 < peak < 1 for peak in logged(output, "memory/device_reserved (GiB)"))
    assert all(share > 0 for share in logged(output, "utilisation/share_of_matmul_rate"))
    rates = zip(
        logged(output, "utilisation/tflops_per_rank"),
        logged(output, "tokens/train_per_sec_per_gpu"),
        strict=True,
    )
    config = json.loads((TINY_LLAMA / "config.json").read_text())
    looked_up = 0 if config["tie_word_embeddings"] else config["vocab_size"] * config["hidden_size"]
    for tflops, tokens in rates:
        assert tflops * 1e12 / tokens == pytest.approx(6 * (planned["parameters"] - looked_up), rel=0.05)


def test_the_trace_has_every_ranks_compute_communication_and_saving(job):
    options = {"zero_stage": 3, "offload_optimizer": True, "activation_offloading": True}
    result = job.launch(2, "--profile", **options)
    assert result.returncode == 0, result.stderr
    output = job.folder / "out"
    lanes = defaultdict(list)
    for event in json.loads((output / "profile.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            lanes[event["pid"], event["cat"]].append(event)
    assert lanes.keys() == set(
        itertools.product([1, 2], ["host", "compute", "communication", "to device", "to host", "saving"])
    )
    for rank in (1, 2):
        compute = sorted(lanes[rank, "compute"], key=lambda event: event["ts"])
        assert all(
            one["ts"] + one["dur"] <= other["ts"] + 0.002 for one, other in itertools.pairwise(compute)
        )
        assert sum(event["name"] == "backward layer 0" for event in compute) == 8
        assert "write checkpoint 2" in [event["name"] for event in lanes[rank, "saving"]]
    assert not (output / ".zrun-incomplete-profile").exists()
    assert logged(job.train(output_dir="plain"), "grad_norm") == logged(output, "grad_norm")
