#!/bin/bash
# A job of any length, in pieces that fit the time limit: sbatch train.sbatch train.so [its arguments]
# The trainer needs checkpoints, in a directory that all nodes share.
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# --exclusive gives all of a node's cores, and this gives all of its memory.
#SBATCH --mem=0
##SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --no-kill

# Five minutes before the limit, --signal reaches the launchers alone. scancel and preemption reach
# this script too, and what becomes of the job is then for Slurm to say.
slurm_has_ended_us=
trap 'slurm_has_ended_us=yes' TERM

# srun gives the highest exit code, which may be a lost node's. The other nodes write the job's here.
export CODE_FILE=$PWD/.exit-code-$SLURM_JOB_ID
# shellcheck disable=SC2016 # The inner shell expands it.
record_code='trap : TERM; "$@"; code=$?; case $code in 0 | 75) echo $code >"$CODE_FILE" ;; esac; exit $code'

# The job goes on while half of its nodes are left. A container goes before ddplaunch. It needs
# Slurm's variables, but no scontrol.
srun --no-kill --kill-on-bad-exit=0 --wait=0 bash -c "$record_code" bash \
  ddplaunch --nnodes "$(((SLURM_NTASKS + 1) / 2)):$SLURM_NTASKS" --max-restarts 10 \
  --rdzv-id "slurm-$SLURM_JOB_ID" --shutdown-timeout 4m "$@"
code=$?
if [[ -s $CODE_FILE ]]; then code=$(<"$CODE_FILE"); fi
rm -f "$CODE_FILE"

# 75 is a stop with the state saved. Where slurm.conf has RequeueExit=75, exiting with it is enough.
if [[ $code == 75 && -z $slurm_has_ended_us ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$code"
