"""A first user on new hardware: launchers, the choice of GPUs, faults and zrun doctor, on emulated GPUs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import (
    MPIRUN,
    ROOT,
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
    assert "GiB, and 200.0 MiB is free on GPU 0" in refused.stderr
    failed = job.launch(2, sequence_len=1 << 20, memory="1TiB")
    assert failed.returncode == 1
    assert all(
        text in failed.stderr for text in ["out of memory on GPU 0", "GiB, and", "of 200.0 MiB is free"]
    )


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
        ("NCCL_COMM_BLOCKING", "1", "NCCL_COMM_BLOCKING=1"),
    ],
)
def test_an_nccl_that_cannot_be_trusted_stops_the_run_before_step_1(job, monkeypatch, variable, value, said):
    monkeypatch.setenv(variable, value)
    result = job.launch(2)
    assert result.returncode == 1, result.stderr
    assert said in result.stderr
    assert "step 1" not in result.stderr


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
    assert all(name.startswith("Attention") for name in failed)


def test_doctor_without_a_gpu_examines_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("EMULATED_DRIVER", "0")
    result = run([ZRUN, "doctor", "--quick"], tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "no NVIDIA driver" in result.stdout
    assert "against plain loops" in result.stdout


def test_both_sides_of_the_offline_benchmark_train(tmp_path):
    options = ["--tiny", "--rows=2", "--micro-batches=2", "--steps=1"]
    ours = run([Path(ZRUN).with_name("emulated_gpu_bench"), *options], tmp_path)
    assert ours.returncode == 0, ours.stdout + ours.stderr
    assert "against plain loops" in ours.stdout
    theirs = run([sys.executable, ROOT / "bench" / "gpu" / "torch_peer.py", *options], tmp_path)
    assert theirs.returncode == 0, theirs.stderr
    assert "tokens/s" in ours.stdout
    assert "tokens/s" in theirs.stdout


def test_the_offline_benchmark_builds_from_the_toolkit_alone(tmp_path):
    cache = (Path(os.environ["ZRUN_BUILD"]) / "CMakeCache.txt").read_text()
    found = dict(re.findall(r"^(\w+):\w+=(.*)$", cache, re.MULTILINE))
    names = ["CMAKE_CUDA_COMPILER", "CMAKE_CUDA_HOST_COMPILER", "ZRUN_NCCL_INCLUDE", "ZRUN_NCCL_LIBRARY"]
    settings = [f"-D{name}={found[name]}" for name in names if name in found]
    settings += [f"-DFMT_ROOT={Path(found['fmt_DIR']).parents[2]}", "-DZRUN_CUDA_ARCHITECTURES=80"]
    if "ZRUN_TEST_THOROUGHLY" not in os.environ:
        # nvcc has compiled the kernels already, by the same rules.
        kernels = " ".join(f'"{path}"' for path in ROOT.glob("compute/cuda/*.cu"))
        objects = " ".join(f'"{path}"' for path in Path(os.environ["ZRUN_BUILD"]).glob("compute/**/*.cu.o"))
        leave_out = f"set_source_files_properties({kernels} PROPERTIES HEADER_FILE_ONLY ON)"
        (tmp_path / "reuse.cmake").write_text(f"{leave_out}\nlink_libraries({objects})")
        settings.append(f"-DCMAKE_PROJECT_INCLUDE={tmp_path}/reuse.cmake")

    result = run(
        [ROOT / "bench" / "gpu" / "run", *settings, "-DCMAKE_CXX_FLAGS_RELEASE=-O0", "--tiny"],
        tmp_path,
        env=os.environ | {"ZRUN_BENCH_BUILD": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""},
    )
    assert "\nno GPU" in result.stdout, result.stderr
