#!/usr/bin/env bash
# Train on every visible GPU, or else on the CPU. The options are those of `iwae-dist train`.
set -euo pipefail
source "$(dirname "$0")/setup.sh" ""
gpus=$(python -m iwae_dist.runtime.launcher)
if [ "$gpus" -gt 1 ]; then
    launcher=(--config_file "$root/launch/accelerate/multi-gpu.yaml" --num_processes "$gpus")
else
    launcher=(--config_file "$root/launch/accelerate/one-gpu.yaml")
fi
exec accelerate launch --quiet "${launcher[@]}" -m iwae_dist "${IWAE_COMMAND:-train}" "$@"
