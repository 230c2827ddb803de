#!/usr/bin/env bash
RECIPE="$(dirname "$0")/sft_0.8b.yaml" exec "$(dirname "$0")/sft_torchrun.sh" "$@"
