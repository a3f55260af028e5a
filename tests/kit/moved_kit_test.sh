#!/usr/bin/env bash
# Usage: moved_kit_test.sh ARCHIVE ENVIRONMENT KIT_ARGUMENT...
# Runs a copy of the kit on CPUs, with the Python of .env/ENVIRONMENT, where there is no network and
# this checkout cannot be seen. Without --device cpu the kit must fail, for want of a GPU.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

if [[ ${1-} != --inside ]]; then
  if ! unshare --map-root-user --mount --net true || ! type ip >/dev/null; then
    echo "This needs iproute2, and the right to make namespaces."
    if [[ -n ${REQUIRE_CLUSTER_TESTS-} ]]; then exit 1; fi
    exit 77
  fi
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cp "$1" "$scratch/kit.pyz"
  cd "$scratch"
  mkdir env
  unshare --map-root-user --mount --net bash "$root/tests/kit/moved_kit_test.sh" --inside "${@:2}"
  exit
fi

# These mounts exist only in the new namespace, so the rm above cannot reach through them.
mount --rbind "$root/.env" env
mount -t tmpfs hidden "$root"
[[ ! -e $root/CMakeLists.txt ]]
# conda's torch.compile looks for headers where they were installed. The libraries stay hidden.
mkdir -p "$root/.env/$2"
ln -s "$PWD/env/$2/include" "$root/.env/$2/include"
ip link set lo up
kit=(env -i PATH=/usr/bin:/bin HOME="$PWD" CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE=1
  CXX="$PWD/env/${2#peer-}/bin/x86_64-conda-linux-gnu-g++" "$PWD/env/$2/bin/python" kit.pyz)

if "${kit[@]}" run one --out "no gpu"; then exit 1; fi
grep --quiet "there is no GPU to test" "no gpu/one.json"

"${kit[@]}" run "${@:3}" --device cpu --out "on cpus" || {
  tail -n 200 "on cpus"/*.log
  exit 1
}
grep --quiet '"passed": true' "on cpus"/*.json
