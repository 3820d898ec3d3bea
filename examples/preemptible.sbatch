#!/usr/bin/env bash
# A Slurm job that saves when its time is nearly up, and queues itself again until the run is finished:
#   sbatch --nodes=4 --time=4:00:00 examples/preemptible.sbatch build/train my.yaml
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# In the background, since a shell handles no signal while it waits for a command in the foreground.
mpirun "$@" &
launcher=$!
warned=false
# One rank is enough, and mpirun's newest child is one. Not every mpirun passes the signal on.
trap 'warned=true; pkill -USR1 --newest --parent "$launcher"' USR1

wait "$launcher"
status=$?
if $warned; then
  wait "$launcher" && scontrol requeue "$SLURM_JOB_ID"
  status=$?
fi
exit "$status"
