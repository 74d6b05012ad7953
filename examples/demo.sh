#!/bin/sh
# Trains, resumes, and then fails on purpose. `make demo` runs this.
set -eu
cd "$(dirname "$0")/.."
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
if [ -d /sys/class/net/lo ]; then export GLOO_SOCKET_IFNAME=lo; fi

run_example() {
    printf '\n# %s\n$ ' "$1"
    shift
    echo "$*"
    "$@"
}

run_example "Train on four ranks, with checkpoints" \
    rankrun --nproc-per-node 4 examples/train.py --steps 100 --checkpoint "$work_directory/model.pt"
run_example "Resume; a rank crashes at step 170, and the job restarts from its checkpoint" \
    rankrun --nproc-per-node 4 --max-restarts 1 examples/train.py --checkpoint "$work_directory/model.pt" --bad-label-at 170
run_example "A crash with no restart left is diagnosed" \
    rankrun --nproc-per-node 4 examples/train.py --bad-label-at 20 || test $? = 1
run_example "So is a deadlock, where torchrun would wait for the 30-minute timeout" \
    rankrun --nproc-per-node 4 examples/deadlock.py || test $? = 124
