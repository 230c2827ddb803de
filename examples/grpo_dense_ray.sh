#!/usr/bin/env bash
# Starts a private Ray on this node. To join a running cluster instead, add ray.address=HOST:6379.
exec mcore-rl rl "$(dirname "$0")/grpo_dense.yaml" "$@"
