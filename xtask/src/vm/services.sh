#!/bin/sh
# Installs $PACKAGE as the manual says, and tries its services under this guest's systemd.
set -eu
trap 'status=$?; [ $status = 0 ] || journalctl --no-pager -n 60 -u "lockstep-*"; exit $status' EXIT

step() { echo "==> $*"; }
as_user() { setpriv --reuid=nobody --regid=nogroup --clear-groups env HOME=/srv/work "$@"; }
eventually() {
    for _ in $(seq 120); do
        eval "$1" && return
        sleep 1
    done
    echo "it never held: $1"
    return 1
}
main_pid() { systemctl show --value --property=MainPID "$1"; }
cgroup_of() { echo "/sys/fs/cgroup$(cut -d: -f3 "/proc/$1/cgroup")"; }
is_frozen() { grep -q 'frozen 1' "$(cgroup_of "$1")/cgroup.events"; }
is_confined() {
    [ "$(cat "$(cgroup_of "$1")/../memory.max")" = $((300 << 20)) ] &&
        grep -qx '[0-9]' "$(cgroup_of "$1")/../cpuset.cpus"
}
is_up() { lockstep nodes --json | grep -q '"state":"up"'; }

step "Installing $PACKAGE under $(systemctl --version | head -1)"
# Indexing the manual pages would take an emulated processor minutes.
dpkg --no-triggers --install "$PACKAGE"
install -d -o nobody /srv/work
mpicc.mpich -o /srv/work/ring tests/programs/ring.c
cd /srv/work

step "The observer counts another user's job"
systemctl start lockstep-observer
as_user JOB=seen mpirun.mpich -n 2 ./ring pause &
eventually 'curl -s 127.0.0.1:9464/metrics | grep -q "^lockstep_mpi_calls_total.*MPI_Bcast"'
touch seen.go
wait $!
systemctl stop lockstep-observer

step "A cluster of one node runs a job"
mkdir -p /etc/lockstep
sed 's/head:/localhost:/' /usr/share/lockstep/examples/resource_cluster.json >/etc/lockstep/resource_cluster.json
lockstep keygen /etc/lockstep/cluster.key
chown lockstep /etc/lockstep/cluster.key
systemctl start lockstep-controller lockstep-agent
eventually is_up
as_user lockstep submit --wait -n 2 -- ./ring
lockstep report 1 | grep MPI_Allreduce

step "A job keeps running, and keeps its limits, whatever becomes of the agent"
job=$(as_user lockstep submit --mem 300M -- sh -c 'echo $$ >pid; until [ -e go ]; do sleep 1; done')
eventually '[ -s pid ]'
pid=$(cat pid)
is_confined "$pid"
for blow in 'systemctl restart lockstep-agent' 'kill -KILL $agent' 'dpkg --no-triggers --install "$PACKAGE"'; do
    agent=$(main_pid lockstep-agent)
    eval "$blow"
    eventually '[ "$(main_pid lockstep-agent)" != "$agent" ] && systemctl -q is-active lockstep-agent && is_up'
    is_confined "$pid"
done

step "Stopping the agent thaws, even when its guardian cannot"
eventually 'lockstep suspend "$job"'
eventually 'is_frozen "$pid"'
systemctl kill --signal=STOP lockstep-agent
systemctl stop --no-block lockstep-agent
systemctl kill --signal=KILL --kill-who=main lockstep-agent || true
eventually '! is_frozen "$pid"'
systemctl kill --signal=CONT lockstep-agent || true
systemctl start lockstep-agent
eventually 'is_up && lockstep resume "$job"'
touch go
lockstep wait "$job"

step "Removing the package stops the services, and keeps the state"
dpkg --no-triggers --remove lockstep
[ "$(main_pid lockstep-agent)$(main_pid lockstep-controller)" = 00 ]
[ -s /var/lib/lockstep/state.db ]
