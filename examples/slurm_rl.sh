#!/usr/bin/env bash
# sbatch --nodes 4 examples/slurm_rl.sh examples/grpo_moe_async.yaml [key=value ...]
# The model and `output` must be on storage that all nodes share. Slurm ends Ray with the job.
#SBATCH --ntasks-per-node 1 --gpus-per-node 8 --exclusive
set -euo pipefail
RAY_AUTH_TOKEN=$(python -c "import secrets; print(secrets.token_hex(32))")
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address="${nodes[0]}:6379"
# Slurm signals every process at the time limit. Ray has to outlive that signal, so that the run can save.
ray=(env --block-signal=TERM ray)
srun --nodes 1 --ntasks 1 --nodelist "${nodes[0]}" "${ray[@]}" start --block --head --port 6379 --include-dashboard false &
for node in "${nodes[@]:1}"; do
    srun --nodes 1 --ntasks 1 --nodelist "$node" "${ray[@]}" start --block --address "$address" &
done
# The run takes the GPUs that the cluster has when it starts.
python -c "
import sys, time, ray
ray.init(sys.argv[1])
while len(ray.nodes()) < int(sys.argv[2]):
    time.sleep(2)" "$address" "${#nodes[@]}"
exec mcore-rl rl "$@" "ray.address=$address"
