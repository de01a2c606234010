#!/usr/bin/env bash
# Print a line of JSON for each epoch. With --watch in place of --all_passes, it follows a live run.
set -euo pipefail

trainer eval --init_model_path="${1:-runs/rate-0.01}" --all_passes --json
