#!/usr/bin/env bash
#SBATCH --job-name=iwae
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
# From the repository's root, once launch/train.sh has made the environment:
#   sbatch --nodes 2 --gpus-per-node 8 --cpus-per-task 32 --time 4:00:00 launch/slurm.sh --config paper --out runs/paper
# Two minutes before the time limit, the job saves and puts itself back in the queue.
set -euo pipefail
source launch/setup.sh ""
per_node=${PROCESSES_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
export PROCESSES=$((per_node * SLURM_JOB_NUM_NODES))
export MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export LAUNCHER_CONFIG=launch/accelerate/multi-node.yaml
[ "$PROCESSES" -gt 1 ] || LAUNCHER_CONFIG=launch/accelerate/one-gpu.yaml

srun --kill-on-bad-exit=1 --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" bash -c 'exec accelerate launch --quiet --config_file "$LAUNCHER_CONFIG" \
    --num_machines "$SLURM_JOB_NUM_NODES" --machine_rank "$SLURM_NODEID" --num_processes "$PROCESSES" \
    --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" -m iwae_dist "${IWAE_COMMAND:-train}" "$@"' - "$@" &
step=$!

save_and_requeue() {
    scancel --signal=TERM "$SLURM_JOB_ID"  # reaches the launchers and ranks, not this script
    wait "$step" && exit 0  # it finished just in time
    scontrol requeue "$SLURM_JOB_ID"
}
trap save_and_requeue USR1
wait "$step"
