#!/usr/bin/env bash
# Run the tests. The options are pytest's: `launch/test.sh -m gpu` checks a node's GPUs.
set -euo pipefail
source "$(dirname "$0")/setup.sh" "[dev]"
cd "$root"
exec pytest --numprocesses 3 --dist worksteal "$@"
