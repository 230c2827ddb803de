#!/usr/bin/env bash
RECIPE="$(dirname "$0")/sft_397b_a17b.yaml" exec "$(dirname "$0")/sft_torchrun.sh" "$@"
