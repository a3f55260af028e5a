# shellcheck shell=bash
# What a user does with an installed ddplaunch. It leaves the caller in a new, temporary folder.
# `cmake` and `cmake_options` are the caller's.

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch" || exit

# Usage: expect CODE TEXT COMMAND...  The command gets no variables.
expect() {
  local output code=0
  output=$(env -i DDPLAUNCH_DEVICE=cpu "${@:3}" 2>&1) || code=$?
  if [[ $code == "$1" && $output == *"$2"* ]]; then return; fi
  echo "${*:3} gave $code, and was to give $1 and '$2':"$'\n'"$output" >&2
  exit 1
}

# Usage: build_here [CMAKE_OPTION...]
build_here() {
  # shellcheck disable=SC2154
  "$cmake" -B build "${cmake_options[@]}" "$@" 2>&1 | tee configure.log
  if grep --quiet 'CMake Warning' configure.log; then exit 1; fi
  "$cmake" --build build --parallel 2
}

# Usage: try_new_project PREFIX
try_new_project() (
  env -i "$1/bin/ddplaunch" new "my trainer"
  cd "my trainer" || exit
  build_here
  expect 0 "accuracy 0.9" "$1/bin/ddplaunch" --nproc 2 build/train.so
  expect 0 "resumed from" "$1/bin/ddplaunch" --nproc 2 build/train.so
)

# Usage: try_own_libraries PREFIX
try_own_libraries() (
  cp -r "$here/own_libraries" .
  cd own_libraries || exit
  build_here -DCMAKE_PREFIX_PATH="$1"
  expect 0 "2 ranks, call 1" "$1/bin/ddplaunch" --nproc 2 build/train.so
  expect 0 "1 ranks, call 1" build/train_program
  # Only a trainer has steps to limit, and to tell of when it fails.
  expect 0 "3 ranks, call 1" "$1/bin/ddplaunch" --nproc 3 --max-steps 1 build/train_program
  expect 1 $'after step 1: oh\n  stack:' "$1/bin/ddplaunch" --nproc 2 build/train_program oh
)

# Usage: try_readers PREFIX
try_readers() (
  cp -r "$here/readers" .
  cd readers || exit
  build_here -DCMAKE_PREFIX_PATH="$1"
  tar --create --file shard.tar read.cpp
  expect 0 "key read" build/train shard.tar
  [[ $(ldd "$1/bin/ddplaunch" "$1/bin/ddplaunch-worker") != *@(libarrow|libarchive)* ]]
)
