#!/usr/bin/env bash
# Trains on several nodes, and resumes after pre-emption, the time limit or a lost node:
#
#   sbatch examples/slurm.sh train.cfg [--key=value ...]
#
# All nodes must see zrun, the config and output_dir.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# srun also reports 143 when it ends the ranks because MPI failed to start, which a restart may never fix.
max_restarts=50

# Pre-emption sends SIGTERM. The ranks then save a checkpoint, and this script must outlive them.
trap '' TERM
srun --kill-on-bad-exit zrun "$@" --auto_resume_from_checkpoints=true
status=$?

# zrun exits with 143 after pre-emption, 138 before the time limit, and 75 after losing a rank. Slurm would treat each
# as the end of the job, so requeue it. A job that Slurm has cancelled or already requeued is no longer RUNNING.
if [[ $status =~ ^(143|138|75)$ && $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]] &&
  ((${SLURM_RESTART_COUNT:-0} < max_restarts)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
