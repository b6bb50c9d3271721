#!/usr/bin/env bash
# A throwaway one-node Slurm on loopback, for trying SLURM=1. It needs root and Debian's slurm-wlm.
# usage: local_slurm.sh DIR, then in another shell: export SLURM_CONF=DIR/slurm.conf. Ctrl-C stops it.
set -euo pipefail
mkdir -p "${1:?name a directory for the state of Slurm}"
dir=$(realpath "$1")
mkdir -p "$dir/state" "$dir/spool"
mungekey --create --force --keyfile "$dir/munge.key"

cat >"$dir/slurm.conf" <<END
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$dir/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MailProg=/bin/true
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=localhost Default=YES State=UP
END
export SLURM_CONF="$dir/slurm.conf"

trap 'kill -KILL $(jobs -p)' EXIT
munged --foreground --force --key-file "$dir/munge.key" --socket "$dir/munge.socket" \
  --pid-file "$dir/munged.pid" --seed-file "$dir/munged.seed" &
sleep 1
# The daemons listen on the address of the host name, so they get a host name of their own: localhost.
unshare --uts bash -c 'hostname localhost && exec slurmctld -D' &
unshare --uts bash -c 'hostname localhost && exec slurmd -D -N localhost' &
wait
