#!/usr/bin/env bash
# One config, two runs: any key can be overridden, and flags take precedence.
set -euo pipefail

for learning_rate in 0.001 0.01; do
    trainer train --config="${1:-trainer.yaml}" --save_dir="runs/rate-$learning_rate" --num_passes=3 \
        optimizer.lr="$learning_rate" data.batch_size=64
done
