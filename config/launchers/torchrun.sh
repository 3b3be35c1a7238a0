#!/usr/bin/env bash
# One node of a torchrun job, with one daemon for its ranks. Run it on each node:
#
#   NODES=2 NODE_RANK=0 RANKS_PER_NODE=8 MASTER_ADDR=node0 ./torchrun.sh train.py job.toml
set -euo pipefail

exec ringfeed run -- torchrun \
    --nnodes "${NODES:-1}" --node-rank "${NODE_RANK:-0}" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" \
    "$@"
