#!/usr/bin/env bash
# Table 1 of Burda et al.: a grid of twelve runs under $OUT (runs/table1), then a report. Options go to every run.
# Run it again to continue after an interruption.
set -euo pipefail
source "$(dirname "$0")/setup.sh" ""
out=${OUT:-runs/table1}
"$root/launch/grid.sh" --param config=paper,paper-2layer --param objective.name=vae,iwae --param objective.k=1,5,50 \
    --out "$out" "$@"
iwae-dist report "$out" --out "$out/report.html"
