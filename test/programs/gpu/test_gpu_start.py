"""A first user on new hardware: launchers, the choice of GPUs, faults and zrun doctor, on emulated GPUs."""

import json
import os
import re
import subprocess
import sys

import pytest
from harness import (
    MPIRUN,
    ZRUN,
    Job,
    free_port,
    logged,
    random_rows,
    run,
    write_model_config,
    write_rows,
)


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    monkeypatch.setenv("EMULATED_GPUS", "2")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def job(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 31}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    return Job(
        tmp_path,
        base_model=write_model_config(tmp_path / "model", **sizes, **heads),
        reinit_weights=True,
        datasets=[{"path": write_rows(tmp_path / "rows.jsonl", random_rows(8, 31, 8))}],
        sequence_len=8,
        global_batch_size=2,
        max_steps=2,
        overwrite_output_dir=True,
    )


def start_as_srun_would(job, **overrides):
    """With one GPU visible to each task, as with --gpus-per-task=1."""
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NODELIST": "127.0.0.1"}
    step |= {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0"}
    return [
        subprocess.Popen(
            job.command(1, **overrides),
            cwd=job.folder,
            env=os.environ | step | {"SLURM_PROCID": rank, "CUDA_VISIBLE_DEVICES": rank},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]


def test_mpirun_torchrun_and_srun_train_the_same_model(job):
    weights = job.train() / "model.safetensors"
    want = weights.read_bytes()
    weights.unlink()
    result = job.launch(2)
    assert "2 on GPU (" in result.stderr
    assert "kernels  match their references" in result.stderr
    assert weights.read_bytes() == want

    weights.unlink()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    result = run(
        [*torchrun, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *job.command(1)], job.folder
    )
    assert result.returncode == 0, result.stderr
    assert weights.read_bytes() == want

    weights.unlink()
    for task in start_as_srun_would(job):
        errors = task.communicate(timeout=120)[1]
        assert task.returncode == 0, errors
    assert weights.read_bytes() == want


def test_more_ranks_than_gpus_names_the_fix_and_the_fix_works(job):
    result = job.launch(3)
    assert result.returncode == 2
    assert "has 2 GPUs for 3 ranks" in result.stderr
    assert "start at most 2 ranks there, or set device: cpu" in result.stderr
    assert not (job.folder / "out").exists()
    assert "3 on CPU" in job.launch(3, device="cpu").stderr


def test_a_rank_whose_only_gpu_is_taken(job):
    narrowed = ["env", "CUDA_VISIBLE_DEVICES=0", *job.command(1)]
    result = run([MPIRUN, "-np", "1", *job.command(1), ":", "-np", "1", *narrowed], job.folder)
    assert result.returncode == 2
    assert "taken all the GPUs that rank 1 on" in result.stderr


def test_any_rank_says_why_it_cannot_join_and_the_help_waits_for_nobody(job):
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    result = run(job.command(1), job.folder, env=os.environ | place | {"RANK": "1", "ZRUN_MASTER_PORT": "x"})
    assert result.returncode == 2
    assert "ZRUN_MASTER_PORT" in result.stderr
    assert "Usage" in run([ZRUN, "--help"], job.folder, env=os.environ | place | {"RANK": "0"}).stdout


def test_a_rank_without_a_gpu_among_ranks_with_one(job):
    hidden = ["env", "CUDA_VISIBLE_DEVICES=", *job.command(1)]
    result = run([MPIRUN, "-np", "1", *job.command(1), ":", "-np", "1", *hidden], job.folder)
    assert result.returncode == 2
    assert "rank 1 on" in result.stderr
    assert "CUDA_VISIBLE_DEVICES" in result.stderr


@pytest.mark.parametrize(
    ("variable", "value", "cause", "warns"),
    [
        ("EMULATED_GPUS", "0", "finds no GPU", False),
        ("EMULATED_DRIVER", "0", "no NVIDIA driver", False),
        ("EMULATED_DRIVER", "11080", "the driver supports CUDA 11.8", True),
        ("EMULATED_CAPABILITY", "75", "is sm_75", True),
    ],
)
def test_without_a_usable_gpu_auto_takes_the_cpu_and_cuda_says_why(
    job, monkeypatch, variable, value, cause, warns
):
    monkeypatch.setenv(variable, value)
    automatic = job.launch()
    assert automatic.returncode == 0
    assert "1 on CPU" in automatic.stderr
    assert (cause in automatic.stderr) == warns
    demanded = job.launch(device="cuda")
    assert demanded.returncode == 2
    assert cause in demanded.stderr


@pytest.mark.parametrize(("fault", "kernel"), [("mma", "flash attention"), ("matmul", "cuBLASLt")])
def test_a_kernel_that_is_wrong_on_one_rank_is_replaced_on_all(job, monkeypatch, fault, kernel):
    want = logged(job.train(), "grad_norm")
    faulty = ["env", f"EMULATED_FAULT={fault}", *job.command(1)]
    result = run([MPIRUN, "-np", "1", *job.command(1), ":", "-np", "1", *faulty], job.folder)
    assert result.returncode == 0, result.stderr
    assert f"warning: {kernel} differs from its reference (rank 1 on" in result.stderr
    assert result.stderr.count("differs") == 1
    on_two_ranks = logged(job.folder / "out", "grad_norm")
    assert on_two_ranks == pytest.approx(want, rel=1e-2)
    monkeypatch.setenv("EMULATED_FAULT", fault)
    assert logged(job.train(), "grad_norm") == on_two_ranks


def test_out_of_memory_names_the_sizes(job, monkeypatch):
    monkeypatch.setenv("EMULATED_MEMORY", str(200 << 20))
    refused = job.launch(2, sequence_len=1 << 20)
    assert refused.returncode == 2
    assert "GiB, and the limit is 120.0 MiB (free on GPU 0" in refused.stderr
    failed = job.launch(2, sequence_len=1 << 20, memory="1TiB")
    assert failed.returncode == 1
    assert re.search(r"out of memory on GPU 0 .* asked for \d.*, and .* of 200.0 MiB is free", failed.stderr)


@pytest.mark.parametrize("keys", [{"zero_stage": 0}, {"zero_stage": 1}, {"zero_stage": 3}])
def test_a_run_that_is_accepted_has_room_beside_nccl(job, monkeypatch, keys):
    """Each connection takes 1 GiB at its first use, and large messages use other ones than small messages."""
    connections = {0: 2, 1: 3, 3: 3}[keys["zero_stage"]]
    plan = json.loads(job.launch(1, "plan", "--json", ranks=2, **keys).stdout)
    needed = plan["peak_bytes"] + (connections << 30) + (80 << 20)
    monkeypatch.setenv("EMULATED_NCCL_MEMORY", str(1 << 30))
    monkeypatch.setenv("EMULATED_MEMORY", str(needed + (64 << 20)))
    job.train(2, **keys)
    monkeypatch.setenv("EMULATED_MEMORY", str(needed - 1))
    refused = job.launch(2, **keys)
    assert refused.returncode == 2, refused.stderr
    assert "out of memory: a rank needs" in refused.stderr


def test_a_probe_survives_a_gpu_that_runs_out_of_memory(job, monkeypatch):
    monkeypatch.setenv("EMULATED_MEMORY", str(200 << 20))
    result = job.launch(2, "probe", sequence_len=30_000, global_batch_size=8, sizes="1,4", memory="1TiB")
    assert result.returncode == 0, result.stderr
    small, large = json.loads((job.folder / "out" / "batch_probe.json").read_text())["sizes"]
    assert small["planned_bytes"] < small["peak_bytes"] < 200 << 20
    assert large["reason"].startswith("out of memory on GPU 0")


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("nccl_error:1:20", "NCCL"),
        ("nccl_hang:1:20", "ddp_timeout"),
        ("kernel:300", "cudaErrorIllegalAddress"),
    ],
)
def test_a_fault_in_a_step_ends_the_job_and_no_model_is_written(job, monkeypatch, fault, said):
    monkeypatch.setenv("EMULATED_FAULT", fault)
    result = job.launch(2, ddp_timeout=5 if "hang" in fault else 100, max_steps=50, save_strategy="no")
    assert result.returncode == 1, result.stderr
    assert said in result.stderr
    assert not (job.folder / "out" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        ("EMULATED_FAULT", "nccl_wrong:1:1", "wrong values (rank 1 on"),
        ("EMULATED_FAULT", "nccl_wrong_large", "wrong values (an all-gather of 8.0 KiB)"),
    ],
)
def test_an_nccl_that_cannot_be_trusted_stops_the_run_before_step_1(job, monkeypatch, variable, value, said):
    monkeypatch.setenv(variable, value)
    result = job.launch(2)
    assert result.returncode == 1, result.stderr
    assert said in result.stderr
    assert "step 1" not in result.stderr


def test_a_matmul_that_is_wrong_only_at_the_models_size_stops_the_run(job, monkeypatch):
    monkeypatch.setenv("EMULATED_FAULT", "large_matmul")
    job.train()
    result = job.launch(micro_batch_size=32)
    assert result.returncode == 1
    assert "gives a wrong result at this model's size (forward pass of 256 tokens" in result.stderr


def test_ranks_with_different_stages_are_told_so(job):
    result = run(
        [MPIRUN, "-np", "1", *job.command(1), ":", "-np", "1", *job.command(1, zero_stage=1)], job.folder
    )
    assert result.returncode == 2
    assert "rank 1 differs from rank 0 in its model, stage" in result.stderr


def test_a_killed_rank_ends_the_other_although_nccl_notices_nothing(job):
    first, second = start_as_srun_would(job, max_steps=1_000_000, save_strategy="no")
    try:
        assert any(line.startswith("step ") and "loss" in line for line in first.stderr)
        second.kill()
        errors = first.communicate(timeout=60)[1]
    finally:
        for task in (first, second):
            task.kill()
            task.communicate()
    assert first.returncode not in (0, -9)
    assert "rank 1" in errors


@pytest.mark.parametrize("launcher", [[], [MPIRUN, "-np", "2"]])
def test_doctor_reports_checks_and_measures(tmp_path, launcher):
    result = run([*launcher, ZRUN, "doctor", "--quick"], tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    for text in ["driver", "GPU 1", "sm_90", "cuBLASLt", "NCCL", "against the CPU", "all-to-all", "GFLOP/s"]:
        assert text in result.stdout
    assert result.stdout.count(" ok\n") >= 20
    assert result.stdout.endswith("All checks passed.\n")


def test_doctor_names_the_kernel_that_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setenv("EMULATED_GPUS", "1")
    monkeypatch.setenv("EMULATED_FAULT", "mma")
    result = run([ZRUN, "doctor", "--quick"], tmp_path)
    assert result.returncode == 1
    failed = [line.split()[0] for line in result.stdout.splitlines() if "FAILED" in line]
    assert failed
    assert all("Attention" in name for name in failed)
    assert "FAILED: out of 2 x 9 tokens" in result.stdout


def test_doctor_without_a_gpu_examines_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("EMULATED_DRIVER", "0")
    result = run([ZRUN, "doctor", "--quick"], tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "no NVIDIA driver" in result.stdout
    assert "against plain loops" in result.stdout
