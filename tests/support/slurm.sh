#!/bin/sh
# Usage: slurm.sh DIR
# Runs a Slurm of two nodes that trusts everybody, so start it only in a private network. Its
# settings are DIR/slurm.conf. It prints "ready", and stays until it is killed.
set -eu
dir=$1
host=$(hostname -s)
mkdir "$dir/state"
cat >"$dir/slurm.conf" <<END
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmctldPidFile=$dir/controller.pid
SlurmdPidFile=$dir/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node09 NodeHostname=$host NodeAddr=127.0.0.1 Port=17001 CPUs=4 RealMemory=2000
NodeName=node10 NodeHostname=$host NodeAddr=127.0.0.1 Port=17002 CPUs=4 RealMemory=2000
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
END
export SLURM_CONF="$dir/slurm.conf"

# Slurm resolves no address on a host that has only 127.0.0.1.
ip link add outer up type veth peer name inner
ip address add 127.1.0.1/32 dev outer

slurmctld -D -c >"$dir/controller.log" 2>&1 &
for node in node09 node10; do slurmd -D -N $node >"$dir/$node.log" 2>&1 & done
srun --quiet --nodes 2 true
echo ready
wait
