"""examples/slurm.sh, with stand-ins for Slurm's commands that act as those of Slurm 22.05 do."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from harness import MODELS, MPIRUN, ROOT, ZRUN, Job, random_rows, write_rows

COMMANDS = {
    # The ranks note their ids, because Slurm signals them itself.
    "srun": f"""shift; {MPIRUN} -np 2 bash -c 'echo $$ >>ranks; exec "$@"' - "$@" """,
    "squeue": "cat job_state",
    "scontrol": 'echo "$@" >>requests',
}


@pytest.fixture
def job(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", random_rows(24, 31, 12))
    (tmp_path / "bin").mkdir()
    for name, text in COMMANDS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    settings = {"global_batch_size": 3, "max_steps": 400, "save_strategy": "no"}
    return Job(tmp_path, base_model=MODELS / "llama", datasets=[{"path": rows}], **settings)


def run_script(folder, signal_number=None, job_state="RUNNING"):
    """Returns the exit status, and what the script asked of Slurm."""
    (folder / "job_state").write_text(job_state)
    for name in ("ranks", "requests"):
        (folder / name).write_text("")
    path = f"{folder / 'bin'}:{Path(ZRUN).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "SLURM_JOB_ID": "7"}
    command = [ROOT / "examples" / "slurm.sh", "train.cfg"]
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True) as script:
        if signal_number:
            next(line for line in script.stderr if line.startswith("step "))
            for rank in (folder / "ranks").read_text().split():
                os.kill(int(rank), signal_number)
            if signal_number == signal.SIGTERM:
                script.terminate()
        script.communicate(timeout=120)
    return script.returncode, (folder / "requests").read_text()


def test_a_job_outlives_pre_emption_and_the_time_limit_but_not_its_cancelling(job):
    assert run_script(job.folder, signal.SIGTERM) == (143, "requeue 7\n")
    assert run_script(job.folder, signal.SIGUSR1) == (138, "requeue 7\n")
    assert run_script(job.folder, signal.SIGTERM, "COMPLETING") == (143, "")
    assert len(list((job.folder / "out").glob("checkpoint-*"))) == 3
    assert run_script(job.folder) == (0, "")
    uninterrupted = job.train(output_dir="whole") / "model.safetensors"
    assert (job.folder / "out" / "model.safetensors").read_bytes() == uninterrupted.read_bytes()
