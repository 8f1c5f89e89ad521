# Prints the start and end times of $1 rounds: `srun true`, then `submit` and `wait` of the lockstep $2.
set -eu
declare -i rounds=$1
declare -r lockstep=$2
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
