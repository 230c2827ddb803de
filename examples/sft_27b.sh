#!/usr/bin/env bash
RECIPE="$(dirname "$0")/sft_27b.yaml" exec "$(dirname "$0")/sft_torchrun.sh" "$@"
