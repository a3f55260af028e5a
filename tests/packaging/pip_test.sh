#!/usr/bin/env bash
# Usage: pip_test.sh WHEEL|GIT_URL
# Installs with pip into a new venv, on a system that shows no conda and no CUDA toolkit.
set -euo pipefail
source "$(dirname "$0")/../../scripts/lib/common.sh"

if [[ -z ${TEST_PYTHON:-} ]]; then
  for tool in python3 unshare readelf; do
    type "$tool" &>/dev/null || fail "install $tool, which this test needs."
  done
  TEST_PYTHON=$(python3 -c 'import sys; print(sys.executable)') \
    exec unshare --map-root-user --mount "$0" "$@"
fi

wanted=$1
if [[ $wanted == *.whl ]]; then wanted=$(realpath "$wanted"); fi
cmake=cmake cmake_options=()
source "$(dirname "$0")/as_a_user.sh"
if [[ $wanted == *.whl ]]; then
  cp "$wanted" .
  wanted=$scratch/${wanted##*/}
fi

# These mounts are in this test's own namespace.
hidden=("$environments" "$root/build" /usr/local/cuda* /opt/cuda*)
for folder in "${hidden[@]}"; do
  if [[ -d $folder ]]; then mount --types tmpfs none "$folder"; fi
done
export PATH=/usr/bin:/bin
if type nvcc micromamba mamba conda 2>/dev/null | grep .; then fail "the test cannot hide these."; fi
type cmake c++ make git >/dev/null || fail "install CMake, a C++20 compiler, make and git in /usr/bin."

venv="$scratch/my venv"
ddplaunch=$venv/bin/ddplaunch
"$TEST_PYTHON" -m venv "$venv"
# The install gets git, but neither the system's compiler nor its headers.
mkdir temporary only-git
ln -s /usr/bin/git only-git
mount --types tmpfs none /usr/include
timed "pip install" env PATH="$scratch/only-git" TMPDIR="$scratch/temporary" \
  "$venv/bin/pip" install --quiet "$wanted"
umount /usr/include
package=$("$ddplaunch" --print-package-folder)
site_packages=$(dirname "$package")

test_no_path_of_the_build_remains() {
  local file
  if grep --recursive --files-with-matches --exclude='*.pyc' --fixed-strings \
    -e "$root/" -e "$scratch/" -e /clone/ -e /pip-build -e /toolchain/ "$package" "$ddplaunch"; then
    fail "these files name a folder of the build."
  fi
  for file in "$package"/bin/* "$package"/lib/libddplaunch.so; do
    readelf --dynamic "$file" | grep --quiet --extended-regexp 'rpath: \[([$]ORIGIN[^:]*:?)+\]$' ||
      fail "$file has an RPATH that is not relative."
  done
}

test_python_and_licences() {
  local version name
  version=$("$venv/bin/python" -c 'import importlib.metadata as m; print(m.version("ddplaunch"))')
  expect 0 "ddplaunch $version" "$ddplaunch" --version
  expect 0 "$package/__init__.py" "$venv/bin/python" -c 'import ddplaunch; print(ddplaunch.__file__)'
  for name in libboost fmt spdlog libhwloc; do
    [[ -n $(find "$package"-*.dist-info/licenses/carried/$name -type f) ]] || fail "$name has no licence."
  done
}

# The process that the shell started is the launcher itself, and it gets the signals.
test_launcher_is_native_and_loads_no_torch() {
  local pid daemon code=0
  mkfifo started
  # shellcheck disable=SC2016 # The rank's shell expands it.
  "$ddplaunch" --nproc 1 --device cpu sh -c 'echo $PPID >started; exec sleep 60' &
  pid=$!
  daemon=$(timeout 30 cat started)
  cat "/proc/$pid/maps" "/proc/$daemon/maps" >maps
  [[ /proc/$pid/exe -ef $package/bin/ddplaunch ]] || fail "the command has not become the launcher."
  kill -TERM $pid
  wait $pid || code=$?
  [[ $code == 143 ]] || fail "after SIGTERM, the launcher gave $code."
  grep --quiet "$package/lib/launcher/libhwloc" maps || fail "the launcher has not loaded its own hwloc."
  if grep --extended-regexp '/lib(torch|c10|cu|nv|nccl|python)' maps; then fail "the launcher loaded these."; fi
}

test_trainers() {
  expect 0 "passed" "$ddplaunch" check
  try_new_project "$venv"
  try_own_libraries "$venv"
  expect 0 "2 ranks, call 1" "$ddplaunch" --nproc 2 --numa-binding node own_libraries/build/train.so
}

test_two_nodes() {
  local port first
  port=$("$TEST_PYTHON" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
  local node=("$ddplaunch" --nnodes 2 --nproc 1 --master-addr 127.0.0.1 --master-port "$port")
  expect 0 "2 ranks, call 1" "${node[@]}" --node-rank 0 own_libraries/build/train.so &
  first=$!
  expect 0 "2 ranks, call 1" "${node[@]}" --node-rank 1 own_libraries/build/train.so
  wait $first
}

test_project_that_finds_torch_itself() (
  cp -r "$here/with_torch" .
  cd with_torch
  # As in an active venv, and with the setting that PyTorch's manual gives.
  PATH=$venv/bin:$PATH build_here -DCMAKE_PREFIX_PATH="$site_packages/torch/share/cmake"
  expect 0 "sum 3, CUDA's kernels loaded" build/plain
)

test_exported_model_trains() (
  cp -r "$root/examples/resnet18" .
  cd resnet18
  "$venv/bin/python" - <<'END'
import ddplaunch, torch
from torch import nn
images = torch.randn(320, 3, 8, 8)
model = nn.Sequential(nn.Conv2d(3, 4, 8), nn.BatchNorm2d(4), nn.Dropout(0.1), nn.Flatten())
ddplaunch.export(model, images[:8], "model.ddpm", modes=["train"])
torch.save({"images": images, "labels": torch.zeros(320, dtype=torch.long)}, "data.pt")
END
  build_here -DCMAKE_PREFIX_PATH="$venv"
  expect 0 "finished after 20 steps" "$ddplaunch" --nproc 2 build/resnet18.so .
  [[ -s model.safetensors ]] || fail "the trainer has written no weights."
)

test_another_torch_is_refused() {
  sed --in-place=.ours "s/^__version__ = .*/__version__ = '2.99.0'/" "$site_packages/torch/version.py"
  local advice="has torch 2.99.0. To put it there, run: pip install"
  expect 125 "$advice" "$ddplaunch" --nproc 2 own_libraries/build/train.so
  expect 125 "$advice" "$ddplaunch" --nproc 2 own_libraries/build/train_program
  expect 2 "2.99.0" PATH="$PATH" cmake --build own_libraries/build
  mv "$site_packages"/torch/version.py{.ours,}
}

test_user_installation() {
  local base="$scratch/user [1]" theirs
  PIP_ROOT_USER_ACTION=ignore PYTHONUSERBASE=$base "$venv/bin/pip" --python "$TEST_PYTHON" \
    install --quiet --user --no-deps --break-system-packages --no-warn-script-location "$wanted"
  ln -s "$base/bin/ddplaunch" linked
  expect 125 "has no torch" ./linked check
  theirs=$(dirname "$(./linked --print-package-folder)")
  ln -s "$site_packages"/{torch,nvidia} "$theirs"
  expect 0 "passed" ./linked check
  cp -r "$(dirname "$theirs")" "$base/lib/python3.99"
  expect 125 "several versions of Python" ./linked check
}

test_uninstall_leaves_nothing() {
  "$venv/bin/pip" uninstall --quiet --yes ddplaunch
  if find "$venv" -ipath "$venv/*ddplaunch*" ! -type d | grep .; then fail "these are left."; fi
}

test_no_path_of_the_build_remains
test_python_and_licences
test_launcher_is_native_and_loads_no_torch
test_trainers
test_two_nodes
test_project_that_finds_torch_itself
test_exported_model_trains
test_another_torch_is_refused
if [[ $wanted == *.whl ]]; then test_user_installation; fi
test_uninstall_leaves_nothing
