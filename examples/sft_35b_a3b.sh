#!/usr/bin/env bash
RECIPE="$(dirname "$0")/sft_35b_a3b.yaml" exec "$(dirname "$0")/sft_torchrun.sh" "$@"
