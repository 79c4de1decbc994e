#!/usr/bin/env bash
# Runs a job file in one allocation, and requeues itself until the matrix is finished:
#   sbatch cluster/slurm.sbatch job.toml
#   sbatch --gpus=4 --time=24:00:00 cluster/slurm.sbatch job.toml
# Flags after the job file go to `dsink run`. The run listens on no port. For more than one node,
# give the job file a [cluster] table with kind = "slurm", and this allocation then only drives the workers' jobs.
#SBATCH --job-name=dsink-run
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -u
job=${1:?usage: sbatch slurm.sbatch JOB.toml [FLAGS]}
shift

# Slurm requeues a job that is preempted or loses its node, but not one that runs out of time.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1

# A shell runs a trap only between commands, or in `wait`.
patiently() {
    "$@" &
    local pid=$! code
    while wait "$pid"; code=$?; [ "$code" -eq "$((128 + $(kill -l USR1)))" ]; do :; done
    return "$code"
}

# If the last attempt died on another node, its lease lasts up to a minute more.
if [ "${SLURM_RESTART_COUNT:-0}" -gt 0 ]; then
    patiently dsink status --watch "$job"
fi

# The same run resumes, so this must never overwrite.
patiently dsink run "$job" "$@" --overwrite=false
