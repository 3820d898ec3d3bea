#!/usr/bin/env bash
# A Slurm job that saves when its time is nearly up, and queues itself again until the run is finished:
#   sbatch --nodes=4 --time=4:00:00 examples/preemptible.sbatch build/train my.yaml
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

warned=false
trap 'warned=true' USR1
# In the background, since a shell handles no signal while it waits for a command in the foreground.
mpirun "$@" &
launcher=$!
$warned || wait "$launcher"
status=$?
if $warned; then
  # Not every mpirun passes the signal on, so it goes to one of its children: any but srun is a rank, and one is enough.
  # It is repeated, since there may be no rank yet.
  while kill -0 "$launcher" 2>/dev/null; do
    pgrep --list-name --parent "$launcher" | awk '$2 != "srun" {print $1; exit}' | xargs -r kill -USR1 2>/dev/null
    sleep 1
  done
  wait "$launcher"
  status=$?
  # A rank that is still starting dies of the signal (138), and has nothing to save.
  if ((status == 0 || status == 138)); then
    scontrol requeue "$SLURM_JOB_ID"
    status=$?
  fi
fi
exit "$status"
