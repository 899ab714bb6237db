"""In stages 2 and 3, the result does not depend on the cluster."""

import signal
import subprocess
import time

import pytest
from harness import Job, logged, random_rows, read_state, write_model_config, write_rows

TYPES = {
    "bf16": {"bf16": True, "optimizer_state": "bf16"},
    "fp32 master": {"bf16": True, "optimizer_state": "fp32"},
    "fp32": {"bf16": False, "optimizer_state": "fp32"},
    "int8": {"bf16": True, "optimizer_state": "int8", "gradient_dtype": "bf16"},
}
STEPS = 6
# All combinations would take too long, so the number types share them out.
# ranks: (stage, threads, gradient checkpointing, offloading)
SETTINGS = {
    "bf16": {
        1: (2, 1, False, False),
        2: (3, 2, False, False),
        3: (2, 1, True, True),
        5: (3, 2, True, True),
        7: (2, 1, False, False),
    },
    "fp32 master": {
        1: (3, 1, True, False),
        2: (2, 2, True, False),
        3: (3, 1, False, True),
        5: (2, 2, False, True),
        7: (3, 1, True, False),
    },
    "fp32": {
        1: (2, 2, False, True),
        2: (3, 1, False, True),
        3: (2, 2, True, False),
        5: (3, 1, True, False),
        7: (2, 2, False, True),
    },
    "int8": {
        1: (3, 2, True, True),
        2: (2, 1, True, True),
        3: (3, 2, False, False),
        5: (2, 1, False, False),
        7: (3, 2, True, True),
    },
}
# (ranks, stage, offloading) of the run that saves, and of the run that resumes.
RESUMES = {
    "bf16": ((5, 2, False), (3, 3, True)),
    "fp32 master": ((7, 3, True), (1, 2, True)),
    "fp32": ((2, 3, True), (7, 2, False)),
    "int8": ((3, 3, True), (2, 2, True)),
}


def fingerprint(output):
    state = read_state(output / f"checkpoint-{STEPS}")
    return {
        "weights": (output / "model.safetensors").read_bytes().hex(),
        "state": {name: values.tobytes() for name, values in state.items()},
        **{key: logged(output, key) for key in ("loss", "grad_norm", "eval_loss", "tokens/total")},
    }


@pytest.fixture(scope="module", params=TYPES)
def reference(request, tmp_path_factory):
    """Large enough to be cut among threads. A step is 6 micro-batches, and an epoch's last is 2."""
    folder = tmp_path_factory.mktemp("same_bits")
    sizes = {"vocab_size": 1021, "hidden_size": 104, "intermediate_size": 712, "num_hidden_layers": 3}
    job = Job(
        folder,
        base_model=write_model_config(folder / "model", **sizes, tie_word_embeddings=request.param == "bf16"),
        reinit_weights=True,
        datasets=[{"path": write_rows(folder / "rows.jsonl", random_rows(52, 1021, 128))}],
        sequence_len=128,
        val_set_size=15,
        micro_batch_size=2,
        global_batch_size=11,
        max_steps=STEPS,
        lr_scheduler="constant_with_warmup",
        warmup_steps=2,
        weight_decay=0.1,
        logging_steps=2,
        save_steps=3,
        overwrite_output_dir=True,
        **TYPES[request.param],
    )
    job.types = request.param
    return job, fingerprint(job.train(output_dir="reference"))


def assert_same(output, want):
    got = fingerprint(output)
    assert [key for key in want if got[key] != want[key]] == []


@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 7])
def test_any_ranks_threads_recomputation_and_offloading(reference, ranks):
    job, want = reference
    stage, threads, recompute, offload = SETTINGS[job.types][ranks]
    output = job.train(
        ranks,
        zero_stage=stage,
        threads=threads,
        gradient_checkpointing=recompute,
        offload_optimizer=offload,
        activation_offloading=offload,
    )
    assert_same(output, want)


def test_a_resume_at_another_rank_count_and_stage(reference):
    job, want = reference
    ranks, stage, offload = RESUMES[job.types][0]
    first = job.train(
        ranks, zero_stage=stage, offload_optimizer=offload, save_from_copy=offload, output_dir="first"
    )
    ranks, stage, offload = RESUMES[job.types][1]
    # Without global_batch_size the new rank count would imply another, but the saved one is kept.
    resumed = job.train(
        ranks,
        zero_stage=stage,
        offload_optimizer=offload,
        global_batch_size="",
        resume_from_checkpoint=first / "checkpoint-3",
    )
    assert_same(resumed, want)


def test_a_resume_in_place_after_a_kill(reference):
    job, want = reference
    output = job.folder / "killed"
    # Far more steps than can pass before the kill. The constant rate makes them the same steps.
    command = job.command(1, output_dir=output, save_steps=2, max_steps=10_000)
    with subprocess.Popen(command, cwd=job.folder) as process:
        while not (output / "checkpoint-2").exists():
            assert process.poll() is None
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = job.train(5, zero_stage=3, output_dir=output, resume_from_checkpoint=output / "checkpoint-2")
    assert_same(resumed, want)


def test_a_unit_that_is_reduced_in_several_windows(tmp_path):
    job = Job(
        tmp_path,
        base_model=write_model_config(tmp_path / "model", vocab_size=40_009, num_hidden_layers=1),
        reinit_weights=True,
        datasets=[{"path": write_rows(tmp_path / "rows.jsonl", random_rows(4, 40_009, 16))}],
        sequence_len=16,
        bf16=False,
        global_batch_size=4,
        max_steps=2,
        save_strategy="no",
    )
    outputs = [
        job.train(ranks, zero_stage=stage, output_dir=ranks) for ranks, stage in [(1, 2), (3, 2), (5, 3)]
    ]
    assert len({(output / "model.safetensors").read_bytes() for output in outputs}) == 1
