#!/usr/bin/env bash
# One rank on every GPU of this node. For several nodes, run it on each with NODES, NODE_RANK and MASTER_ADDR set.
set -euo pipefail
if [[ "${NODES:-1}" == 1 ]]; then
    # torchrun's own store listens on every address. This way it uses a file, and the ranks meet on loopback.
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
    meeting=(--rdzv-backend c10d --rdzv-conf store_type=file --local-addr 127.0.0.1)
else
    meeting=(--node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}")
fi
exec torchrun --nproc-per-node "${RANKS:-gpu}" --nnodes "${NODES:-1}" "${meeting[@]}" \
    -m mcore_rl sft "${RECIPE:-$(dirname "$0")/sft.yaml}" "$@"
