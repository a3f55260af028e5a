# shellcheck shell=bash
# Sourced by the scripts beside this folder: picks a flavour, creates environments and builds.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
environments=$root/.env
cmake_arguments=() # For build() to configure with.

fail() {
  echo "$(basename "$0"): $1" >&2
  exit "${2:-1}"
}

# Usage: print_time NAME SECONDS
print_time() { printf 'time: %-12s %2d min %02d s\n' "$1" $(($2 / 60)) $(($2 % 60)); }

# Usage: timed NAME COMMAND...
# Runs the command and prints its time, which also goes into STAGE_TIMES_FILE if that is set.
timed() {
  local start=$SECONDS
  "${@:2}"
  print_time "$1" $((SECONDS - start)) | tee --append "${STAGE_TIMES_FILE:-/dev/null}"
}

# Sets `flavour` (cpu, cuda or wheel), `preset` (asan, tsan or none) and `build_dir`, and leaves the
# other arguments in `rest`.
choose_flavour() {
  flavour=
  preset=
  rest=()
  local argument
  for argument in "$@"; do
    case $argument in
      --cpu | --cuda | --wheel) flavour=${argument#--} ;;
      --asan | --tsan) flavour=cpu preset=${argument#--} ;;
      *) rest+=("$argument") ;;
    esac
  done
  if [[ -z $flavour ]]; then
    flavour=cpu
    if [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then flavour=cuda; fi
  fi
  build_dir=$root/build/${preset:-$flavour}
}

# The environment whose Python has the PyTorch that matches the flavour's LibTorch.
peer_of() {
  if [[ $1 == wheel ]]; then echo wheel; else echo "peer-$1"; fi
}

conda_tool() {
  type -P micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}" | head -n 1 || true
}

# Makes the environment NAME match environments/NAME.yml.
ensure_environment() {
  local file=$root/environments/$1.yml prefix=$environments/$1 tool
  # The copy is made last, so an interrupted creation starts again.
  if cmp -s "$file" "$prefix/environment.yml"; then return; fi
  tool=$(conda_tool)
  [[ -n $tool ]] || fail "install micromamba (or mamba or conda) first: it fetches LibTorch and the compiler."
  echo "Creating ${prefix#"$root"/} with $(basename "$tool")" >&2
  rm -rf "$prefix"
  mkdir -p "$environments"
  # The override lets the CUDA packages install on a machine that has no driver.
  CONDA_OVERRIDE_CUDA=${CONDA_OVERRIDE_CUDA:-13.0} \
    "$tool" env create --yes --prefix "$prefix" --file "$file" >"$prefix.log" 2>&1 || {
    tail -n 15 "$prefix.log" >&2
    fail "$(basename "$tool") could not create $prefix. Its whole output is in $prefix.log."
  }
  cp "$file" "$prefix/environment.yml"
}

# For the tests of clusters. Those need root's rights anyway, so most of it comes from Debian.
ensure_cluster_tools() {
  ensure_environment etcd
  if type slurmctld slurmd srun mpirun ip pgrep &>/dev/null; then return; fi
  if [[ $EUID != 0 ]] || ! type apt-get &>/dev/null; then return; fi
  echo "Installing Slurm, Open MPI, iproute2 and procps with apt-get" >&2
  apt-get update --quiet=2 >&2
  DEBIAN_FRONTEND=noninteractive apt-get install --yes --quiet=2 --no-install-recommends \
    slurmctld slurmd slurm-client openmpi-bin iproute2 procps >/dev/null
}

# A compiler that reads LibTorch's headers takes about 2 GB.
parallel_jobs() {
  local by_memory by_cores
  by_memory=$(awk '/^MemAvailable:/ { print int($2 / 2000000) }' /proc/meminfo)
  by_cores=$(env -u OMP_NUM_THREADS nproc)
  echo $((by_memory < 1 ? 1 : by_memory < by_cores ? by_memory : by_cores))
}

# Configures `build_dir` with the flavour's own compiler, and puts its tools first on PATH.
# Arguments go to CMake.
configure() {
  ensure_environment "$flavour"
  local prefix=$environments/$flavour
  export PATH=$prefix/bin:$PATH
  export CCACHE_BASEDIR=$root
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
  export CCACHE_DEPEND=1 # Otherwise a miss runs the preprocessor twice.

  local compiler=$prefix/bin/x86_64-conda-linux-gnu-g++
  local search=$prefix
  if [[ $flavour == wheel ]]; then search="$prefix/lib/python3.12/site-packages/torch;$prefix"; fi
  local options=(
    -DCMAKE_CXX_COMPILER="$compiler"
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache
    -DCMAKE_PREFIX_PATH="$search"
    -DCMAKE_COMPILE_WARNING_AS_ERROR=ON
    -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
    -DDDPLAUNCH_BUILD_TESTS=ON
    -DDDPLAUNCH_PEER_PYTHON="$root/.env/$(peer_of "${flavour/cuda/cpu}")/bin/python"
    -DDDPLAUNCH_VIEWERS_PYTHON="$root/.env/viewers/bin/python"
  )
  if [[ $flavour != cuda && -z $preset ]]; then
    options+=(-DDDPLAUNCH_KIT_ENVIRONMENT="$(peer_of "$flavour")")
  fi
  if [[ $flavour != wheel ]]; then options+=(-DDDPLAUNCH_WITH_WEBDATASET=ON -DDDPLAUNCH_WITH_ARROW=ON); fi
  if [[ -n $preset ]]; then options+=(--preset "$preset"); fi
  if [[ $flavour != cpu ]]; then
    # Without these, LibTorch's CMake package takes the system's toolkit.
    options+=(
      -DCMAKE_CUDA_COMPILER="$prefix/bin/nvcc"
      -DCMAKE_CUDA_HOST_COMPILER="$compiler"
      -DCUDAToolkit_ROOT="$prefix/targets/x86_64-linux"
      -DCUDA_TOOLKIT_ROOT_DIR="$prefix/targets/x86_64-linux"
    )
  fi
  local record=$build_dir/options.txt
  options+=("$@")
  if [[ $record -nt $prefix/environment.yml && $(<"$record") == "${options[*]}" ]]; then return; fi
  cmake --fresh -S "$root" -B "$build_dir" -G Ninja --log-level=ERROR "${options[@]}" >&2
  echo "${options[*]}" >"$record"
}

# Builds the given targets, or everything.
build() {
  configure "${cmake_arguments[@]}"
  cmake --build "$build_dir" --parallel "$(parallel_jobs)" --target "${@:-all}" >&2
}
