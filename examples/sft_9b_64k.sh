#!/usr/bin/env bash
RECIPE="$(dirname "$0")/sft_9b_64k.yaml" exec "$(dirname "$0")/sft_torchrun.sh" "$@"
