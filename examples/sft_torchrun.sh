#!/usr/bin/env bash
# One rank on every GPU of this node. For several nodes, run it on each with NODES, NODE_RANK and MASTER_ADDR set.
set -euo pipefail
exec torchrun --nproc-per-node "${RANKS:-gpu}" --nnodes "${NODES:-1}" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" \
    -m mcore_rl sft "$(dirname "$0")/sft.yaml" "$@"
