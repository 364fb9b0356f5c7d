#!/usr/bin/env bash
# Starts Ray on a Slurm allocation and trains there. The arguments go to raylrl:
#   RAYLRL_STORAGE=/shared/runs sbatch cluster/slurm.sh config=cluster/7b-16gpu.yaml
# Submit it with raylrl's environment active. The nodes must share that, your home and the working folder.
#SBATCH --job-name=raylrl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${SLURM_JOB_ID:?Submit this script with sbatch.}"
: "${RAYLRL_STORAGE:?Set it to a folder that all nodes share, or to an s3:// or gs:// address.}"
export RAYLRL_PROFILE="${RAYLRL_PROFILE:-paper}"
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Slurm has no spot nodes. These labels only divide the allocation as the example settings expect.
on_demand_nodes="${ON_DEMAND_NODES:-$(((${#nodes[@]} + 1) / 2))}"

unset RAY_ADDRESS RAY_AUTH_TOKEN
export RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265 RAY_TMPDIR="/tmp/ray-$SLURM_JOB_ID"
export RAY_JOB_STOP_WAIT_TIME_S=300  # Time to save a checkpoint after `ray job stop`.
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH="$HOME/.ray/slurm-$SLURM_JOB_ID.token"

submission="raylrl-$SLURM_JOB_ID"
children=()
finish() {
    # When an srun ends, Slurm ends its step, and with it that node's Ray.
    for child in "${children[@]}"; do kill "$child" 2>/dev/null || true; done
    wait
    rm -f "$RAY_AUTH_TOKEN_PATH"
}
trap finish EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

(umask 077 && mkdir -p "$HOME/.ray" && python -c 'import secrets; print(secrets.token_hex(32))' >"$RAY_AUTH_TOKEN_PATH")

start_node() {
    local index=$1 capacity=spot
    shift
    if ((index < on_demand_nodes)); then capacity=on-demand; fi
    srun --nodes=1 --ntasks=1 --nodelist="${nodes[index]}" --export=ALL --cpu-bind=none \
        ray start --block --labels="raylrl/capacity=$capacity" --metrics-export-port=8080 "$@" &
    children+=($!)
}

# This script runs on the first node, so it reaches the head's job API on loopback.
start_node 0 --head --port=6379 --dashboard-host=127.0.0.1
until ray job list >/dev/null 2>&1; do
    if ! kill -0 "${children[0]}" 2>/dev/null || ((SECONDS > 300)); then
        echo "Ray's head did not start on ${nodes[0]}. Its logs are under $RAY_TMPDIR there." >&2
        exit 1
    fi
    sleep 2
done
for ((index = 1; index < ${#nodes[@]}; index++)); do
    start_node "$index" --address="${nodes[0]}:6379"
done

# Ten minutes before the time limit, the run saves, and the job goes back into the queue.
out_of_time=false
trap 'out_of_time=true; ray job stop "$submission"' USR1

# A requeued job keeps its id, and so resumes its output.
# In the background, because bash runs no trap until a foreground command ends.
ray job submit --submission-id="$submission" -- python -m raylrl.run cluster.wait_for_nodes=true \
    "output=$RAYLRL_STORAGE/$SLURM_JOB_NAME-$SLURM_JOB_ID" "$@" &
children+=($!)
if wait $! && ! $out_of_time; then exit 0; fi

if ! $out_of_time; then
    # raylrl's own statuses are final: it has said why it stopped. A signal, or a head that is gone, is a crash.
    status=$(python -c 'import sys; from ray.job_submission import JobSubmissionClient as Client
print(Client().get_job_info(sys.argv[1]).driver_exit_code)' "$submission" || true)
    if [[ $status == [12] ]]; then exit "$status"; fi
    crashes="$HOME/.ray/slurm-$SLURM_JOB_ID.crashes"
    echo "$status" >>"$crashes"
    if (($(wc -l <"$crashes") > ${MAX_CRASHES:-3})); then
        echo "The run has crashed more than ${MAX_CRASHES:-3} times (MAX_CRASHES), and is not queued again." >&2
        exit 1
    fi
fi
scontrol requeue "$SLURM_JOB_ID"
