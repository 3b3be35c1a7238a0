#!/usr/bin/env bash
# sbatch slurm.sbatch train.py job.toml
#
# One task on each node, so one daemon for each node, with the task's cores and memory limit.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Some releases of srun do not take --cpus-per-task from the job.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    ringfeed run -- torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:${MASTER_PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" \
    "$@"
