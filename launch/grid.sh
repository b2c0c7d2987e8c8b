#!/usr/bin/env bash
# Train a grid of runs on every visible GPU, or else on the CPU. The options are those of `iwae-dist grid`.
IWAE_COMMAND=grid exec "$(dirname "$0")/train.sh" "$@"
