#!/bin/sh
# A Slurm epilog that leaves each job's report with its owner, as lockstep-JOB.NODE.html and .json
# in the job's working directory. Install it on every node, and name it in slurm.conf:
#
#     Epilog=/etc/slurm/lockstep-epilog.sh

# Slurm gives an epilog no PATH.
PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
lockstep=${LOCKSTEP:-$(command -v lockstep)}
state_dir=${LOCKSTEP_STATE_DIR:-/run/lockstep}

directory=${SLURM_JOB_WORK_DIR:-$(getent passwd "$SLURM_JOB_UID" | cut -d: -f6)}
report=$directory/lockstep-$SLURM_JOB_ID.$SLURMD_NODENAME

# As the owner, so that root writes to no path that a user controls, and the report has only that
# user's processes. The time limit keeps a dead file server from holding up the node.
timeout --signal=KILL "${LOCKSTEP_EPILOG_SECONDS:-20}" \
    setpriv --reuid="$SLURM_JOB_UID" --regid="$SLURM_JOB_GID" --init-groups --reset-env \
    "$lockstep" report "$SLURM_JOB_ID" --state-dir "$state_dir" \
    --report "$report.html" --report "$report.json" </dev/null >/dev/null 2>&1

# A job without MPI has no report, and Slurm drains a node whose epilog fails.
exit 0
