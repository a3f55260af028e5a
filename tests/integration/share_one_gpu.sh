#!/usr/bin/env bash
# Usage: share_one_gpu.sh RANKS LAUNCHER [ITS_ARGUMENT...]
# Runs a job whose ranks all use the first GPU, over the real NCCL. It refuses that on one host, so
# each rank is a node with a host name of its own, and they talk over loopback.
set -euo pipefail
if ! unshare --map-root-user --uts true; then
  echo "skipped: this needs the right to make namespaces"
  exit 77
fi
export NCCL_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
port=$((20000 + RANDOM % 10000))
nodes=()
for ((node = 0; node < $1; node++)); do
  # shellcheck disable=SC2016 # The inner shell expands them.
  unshare --map-root-user --uts sh -c 'hostname "$0" && exec "$@"' "node$node" \
    "$2" --nproc 1 --nnodes "$1" --node-rank "$node" \
    --master-addr 127.0.0.1 --master-port "$port" "${@:3}" &
  nodes+=($!)
done
code=0
for node in "${nodes[@]}"; do wait "$node" || code=$?; done
exit "$code"
