# Runs a one-node Slurm in the current namespaces until SIGTERM. $1 is its way of tracking processes.
set -eu
declare -r proctrack=$1 dir=$PWD/slurm-$1
declare -a cgroups=()
trap 'kill $(jobs -p); wait; for it in "${cgroups[@]}"; do find "$it" -depth -type d -delete; done' EXIT
declare -x SLURM_CONF=$dir/slurm.conf

hostname n1
ip link set lo up
ip link add d0 type bridge
ip address add 10.77.9.1/24 dev d0
ip link set d0 up
mkdir -p "$dir/state" "$dir/spool"
echo '127.0.0.1 localhost n1' >"$dir/hosts"
mount --bind "$dir/hosts" /etc/hosts
cat >"$SLURM_CONF" <<END
ClusterName=bench
SlurmctldHost=n1(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$dir/munge.socket
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
MailProg=/bin/true
ReturnToService=2
ProctrackType=proctrack/$proctrack
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
NodeName=n1 NodeAddr=127.0.0.1 $(slurmd -C | head -1 | cut -d' ' -f2-6)
SchedulerParameters=batch_sched_delay=0
PartitionName=main Nodes=n1 OverSubscribe=FORCE:1 Default=YES
PartitionName=scavenge Nodes=n1 OverSubscribe=FORCE:1
END
# Slurm makes its cgroups at the root of what it sees, so it is shown only one of ours.
if [ "$proctrack" = cgroup ]; then
    for controller in freezer cpu; do
        declare own=$(sed -nE "s/^[0-9]+:$controller(,cpuacct)?://p" /proc/self/cgroup)
        cgroups+=("/sys/fs/cgroup/$controller${own:?this needs cgroup v1}/lockstep-$$")
    done
    mkdir -p "${cgroups[@]}" "$dir/cgroup/freezer"
    mount --bind "${cgroups[0]}" "$dir/cgroup/freezer"
    # A process that joins `idle` has the lowest priority.
    echo 1 >"${cgroups[1]}/cpu.idle"
    ln -s "${cgroups[1]}" idle
    printf '%s\n' CgroupPlugin=cgroup/v1 "CgroupMountpoint=$dir/cgroup" >"$dir/cgroup.conf"
fi
mungekey --create --keyfile "$dir/munge.key"
munged --foreground --force --key-file="$dir/munge.key" --socket="$dir/munge.socket" --pid-file="$dir/munge.pid" \
    --seed-file="$dir/seed" 2>"$dir/munge.log" &
timeout 60 sh -c 'until [ -S "$0" ]; do sleep 0.1; done' "$dir/munge.socket"
slurmctld -D 2>"$dir/slurmctld.log" &
slurmd -D -N n1 -d "$(command -v slurmstepd)" 2>"$dir/slurmd.log" &
timeout 60 sh -c 'until [ "$(sinfo --noheader --format=%T 2>&1)" = idle ]; do sleep 0.2; done'

echo ready
wait
