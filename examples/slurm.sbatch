#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=USR1@120
# On a cluster with GPUs, add: #SBATCH --gpus-per-node=8
#
#     sbatch examples/slurm.sbatch examples/train.py --checkpoint $HOME/model.pt
#
# The agent on each node reads the node count, its node rank and the rendezvous endpoint from Slurm. Two minutes before
# the time limit, every worker receives SIGUSR1. Handle it to save a checkpoint; without a handler, the worker exits.

srun rankrun --nproc-per-node "${RANKS_PER_NODE:-gpu}" --max-restarts 3 "$@"
