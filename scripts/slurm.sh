#!/usr/bin/env bash
# sbatch scripts/slurm.sh --config x.yaml
# Two minutes before the time limit, the run saves a checkpoint and the job is requeued.
# On `scancel` or pre-emption it saves a checkpoint and exits. Slurm itself requeues a pre-empted job.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-100} # Seconds to save. Older torch allows 30.

save_checkpoint() {
    scancel --signal=TERM "$SLURM_JOB_ID" # torchrun forwards it to the processes, which save a checkpoint.
    wait
}
trap 'save_checkpoint; scontrol requeue "$SLURM_JOB_ID"; exit 0' USR1
trap 'trap "" TERM; save_checkpoint; exit 143' TERM

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" torchrun --nnodes "$SLURM_NNODES" --nproc-per-node auto --max-restarts 3 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
    -m trainer_cli train "$@" &
wait $!
