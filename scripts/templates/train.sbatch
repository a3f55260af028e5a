#!/bin/bash
# A job of any length, in pieces that fit the time limit: sbatch train.sbatch train.so [its arguments]
# The trainer needs checkpoints, in a directory that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# --exclusive gives all of a node's cores, and this gives all of its memory.
#SBATCH --mem=0
##SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Five minutes before the limit, --signal reaches the launchers alone. scancel and preemption reach
# this script too, and what becomes of the job is then for Slurm to say.
slurm_has_ended_us=
trap 'slurm_has_ended_us=yes' TERM

# A container goes on this line, around ddplaunch. It needs Slurm's variables, but no scontrol.
srun ddplaunch --shutdown-timeout 4m "$@"
code=$?

# 75 is a stop with the state saved. Where slurm.conf has RequeueExit=75, exiting with it is enough.
if [[ $code == 75 && -z $slurm_has_ended_us ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$code"
