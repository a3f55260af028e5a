#!/usr/bin/env bash
# Usage: moved_install_test.sh CMAKE BUILD_DIR COMPILER HAS_READERS
# Installs a build, moves the installation, and builds and runs trainers against it.
set -euo pipefail
cmake=$1
cmake_options=(-G Ninja -DCMAKE_CXX_COMPILER="$3" -DCMAKE_BUILD_TYPE=None)
source "$(dirname "$0")/as_a_user.sh"

"$cmake" --install "$2" --prefix "$scratch/first" >/dev/null
prefix="$scratch/with space"
mv "$scratch/first" "$prefix"
[[ $(ldd "$prefix/bin/ddplaunch-worker") == *"libddplaunch.so => $prefix/"* ]]

try_new_project "$prefix"
try_own_libraries "$prefix"
if [[ $4 == 1 ]]; then try_readers "$prefix"; fi
