#!/usr/bin/env bash
# Usage: gpu_test.sh GPUS_NEEDED COMMAND...
# Runs the command, or exits with 77, which CTest shows as a skip, if there are too few GPUs.
# With REQUIRE_GPUS=N, a test that needs at most N fails instead of being skipped.
set -euo pipefail
gpus=$(nvidia-smi -L 2>/dev/null | grep -c '^GPU') || true
code=0
if ((gpus < $1)); then
  echo "This needs $1 GPUs, and nvidia-smi lists $gpus."
  code=77
else
  "${@:2}" || code=$?
fi
if ((code == 77 && ${REQUIRE_GPUS:-0} >= $1)); then exit 1; fi
exit "$code"
