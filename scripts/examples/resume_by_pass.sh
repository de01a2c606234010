#!/usr/bin/env bash
# Resume from the end of epoch 1 at a lower learning rate. The later checkpoints are archived, not deleted.
set -euo pipefail

trainer train --save_dir="${1:-runs/rate-0.01}" --start_pass=2 --num_passes=4 optimizer.lr=0.002
