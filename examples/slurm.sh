#!/usr/bin/env bash
# Trains on several nodes, and goes on after pre-emption, the time limit or a lost node:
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

# srun also reports 143 when it ends the ranks because MPI failed to start, which a restart may never mend.
most_restarts=50

# Pre-emption sends SIGTERM. The ranks save a checkpoint on it, and this script must outlive them.
trap '' TERM
srun --kill-on-bad-exit zrun "$@" --auto_resume_from_checkpoints=true
status=$?

# 143 follows the checkpoint on pre-emption, 138 the one before the time limit, and 75 a lost rank. Slurm would take
# any of them for the job's end. A job that it has cancelled, or requeued itself, no longer counts as running.
if [[ $status =~ ^(143|138|75)$ && $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]] &&
  ((${SLURM_RESTART_COUNT:-0} < most_restarts)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
