"""zrun probe, and its two reports."""

import json
import resource

import numpy as np
import pytest
from harness import MODELS, Job, logged, random_rows, read_tensors, run, write_rows


@pytest.fixture
def job(tmp_path):
    return Job(
        tmp_path,
        base_model=MODELS / "llama",
        datasets=[{"path": write_rows(tmp_path / "rows.jsonl", random_rows(48, 50, 16))}],
        sequence_len=16,
        lr_scheduler="constant",
        num_epochs=100,
    )


def reports(job, result):
    assert result.returncode == 0, result.stderr
    return [
        json.loads((job.folder / "out" / name).read_text()) for name in ("batch_probe.json", "capacity.json")
    ]


def planned_bytes(job, **overrides):
    return json.loads(job.launch(1, "plan", "--json", **overrides).stdout)["peak_bytes"]


def test_sizes_grow_until_a_step_has_no_more_rows(job):
    result = job.launch(2, "probe", global_batch_size=12)
    probe, capacity = reports(job, result)
    assert [size["micro_batch_size"] for size in probe["sizes"]] == [1, 2, 4, 6]
    assert probe["largest_is_only_the_largest_tried"]
    assert "largest micro-batch size that fits: 6, which is only the largest tried" in result.stdout
    assert (
        probe["fastest"]
        == max(probe["sizes"], key=lambda size: size["samples_per_second"])["micro_batch_size"]
    )
    for size, evidence in zip(probe["sizes"], capacity["sizes"], strict=True):
        warm_up, *timed = evidence["updates"]
        assert size["seconds_per_step"] == pytest.approx(np.mean([update["seconds"] for update in timed]))
        assert size["samples_per_second"] == pytest.approx(12 / size["seconds_per_step"])
        assert size["hours"] == pytest.approx(400 * size["seconds_per_step"] / 3600)
        assert (warm_up["warm_up"], len(timed)) == (True, 2)
        assert warm_up["allocated_bytes"] == size["planned_bytes"] < size["peak_bytes"]
    assert planned_bytes(job, ranks=2, global_batch_size=12, micro_batch_size=6) == size["planned_bytes"]


@pytest.mark.parametrize("options", [{"optimizer_state": "int8"}, {"reinit_weights": True, "bf16": False}])
def test_the_evidence_is_that_of_a_real_run(job, options):
    _, capacity = reports(job, job.launch(3, "probe", sizes=2, zero_stage=3, **options))
    same = {"micro_batch_size": 2, "global_batch_size": 6, "max_steps": 3, **options}
    before = read_tensors(job.train(**same, learning_rate=0, output_dir="before") / "model.safetensors")
    output = job.train(**same)  # The reports do not make output_dir count as used.
    after = read_tensors(output / "model.safetensors")
    change = np.concatenate([np.abs(after[name].astype(float) - before[name]).ravel() for name in before])
    [evidence] = capacity["sizes"]
    assert evidence["largest_weight_change"] == change.max() > 0
    assert evidence["mean_weight_change"] == pytest.approx(change.mean())
    assert [update["loss"] for update in evidence["updates"]] == logged(output, "loss")
    assert (capacity["parameters"], capacity["tensors"]) == (change.size, len(before))
    for update in evidence["updates"]:
        assert (update["status"], update["gradients_finite"], update["moments_finite"]) == ("ok", True, True)
        assert update["tensors_with_nonzero_gradient"] == len(before)


def test_sizes_that_no_step_fills_become_the_largest_that_one_does(job):
    probe, _ = reports(job, job.launch(1, "probe", sizes="2000,1000", global_batch_size=3))
    assert [size["micro_batch_size"] for size in probe["sizes"]] == [3]


def test_a_diverging_run_shows(job):
    result = job.launch(1, "probe", sizes=1, learning_rate=1e39)
    [evidence] = reports(job, result)[1]["sizes"]
    assert "not finite" in result.stderr
    assert not evidence["weights_finite"]
    assert [update["gradients_finite"] for update in evidence["updates"]] == [True, False, False]


def test_a_size_that_the_plan_rules_out_ends_the_probe(job):
    memory = planned_bytes(job, sequence_len=1024, micro_batch_size=5)
    result = job.launch(1, "probe", sequence_len=1024, memory=memory)
    probe, _ = reports(job, result)
    assert [size["fits"] for size in probe["sizes"]] == [True, True, True, False]
    assert "largest micro-batch size that fits: 4\n" in result.stdout


def test_it_survives_a_failed_allocation(job):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))

    command = job.command(1, "probe", sequence_len=1 << 17, sizes="1,48", memory="1TiB")
    probe, _ = reports(job, run(command, job.folder, preexec_fn=limit))
    assert probe["largest_that_fits"] == 1
    assert probe["sizes"][1]["reason"].startswith("out of memory")
