#!/usr/bin/env bash
# sbatch --nodes 32 examples/slurm_sft.sh examples/sft_397b_a17b.yaml [key=value ...]
# `output`, the data and data.cache_dir must be on storage that all nodes share.
#SBATCH --ntasks-per-node 1 --gpus-per-node 8 --exclusive
set -euo pipefail
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
exec srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" -m mcore_rl sft "$@"
