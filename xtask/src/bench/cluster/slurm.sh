# Starts a one-node Slurm in the current namespaces, and prints the start and end times of $1
# rounds: `srun true`, then Lockstep's `submit` and `wait`. The daemons end with the PID namespace.
set -eu
declare -i rounds=$1
declare -r lockstep=$2 dir=$PWD/slurm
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
ProctrackType=proctrack/pgid
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
NodeName=n1 NodeAddr=127.0.0.1 $(slurmd -C | head -1 | cut -d' ' -f2-6)
PartitionName=all Nodes=n1 Default=YES
END
mungekey --create --keyfile "$dir/munge.key"
munged --force --key-file="$dir/munge.key" --socket="$dir/munge.socket" --pid-file="$dir/munge.pid" \
    --seed-file="$dir/seed" --log-file="$dir/munge.log"
slurmctld -D 2>"$dir/slurmctld.log" &
slurmd -D -N n1 -d "$(command -v slurmstepd)" 2>"$dir/slurmd.log" &
timeout 60 sh -c 'until [ "$(sinfo --noheader --format=%T 2>&1)" = idle ]; do sleep 0.2; done'

for ((; rounds > 0; rounds--)); do
    # Pause, so that each system has cleaned up after its last job before the other is timed.
    sleep 0.2
    declare times=$EPOCHREALTIME
    srun true
    times+=" $EPOCHREALTIME"
    sleep 0.2
    times+=" $EPOCHREALTIME"
    "$lockstep" wait "$("$lockstep" submit -o /dev/null true)"
    echo "$times $EPOCHREALTIME"
done
