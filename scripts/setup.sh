# The environments and the build behind ./run, which sources this with `root` set.
# shellcheck shell=bash disable=SC2154

fail() {
  echo "error: $*" >&2
  exit 2
}

has_gpu() { [ -e /dev/nvidiactl ] || [ -e /dev/dxg ] && nvidia-smi -L >/dev/null 2>&1; }

device=${TANDEM_DEVICE:-$(has_gpu && echo cuda || echo cpu)}
[[ $device =~ ^(cpu|cuda)$ ]] || fail "TANDEM_DEVICE is '$device'; it must be cpu or cuda"
state=$root/.build
build=$state/$device
environment=$state/$device-env
test_environment=$state/checks
wheels=lib/python3.13/site-packages # in a CUDA environment

# Runs a command under the setup lock, with its output on stderr and /dev/null as its stdin.
run_with_lock() {
  mkdir -p "$state"
  {
    flock 9
    "$@" </dev/null >&2
  } 9>"$state/lock"
}

report_failure() {
  tail -n 60 "$state/last.log"
  echo "error: $1 failed; all of its output is in $state/last.log"
  exit 1
}

# Shows a command's output only if it fails.
run_quietly() { "$@" >"$state/last.log" 2>&1 9>&- || report_failure "\`$*\`"; }

find_solver() {
  solver=$(command -v micromamba mamba conda | head -n 1) || true
  [ -z "$solver" ] || return 0
  solver=$state/micromamba
  [ ! -x "$solver" ] || return 0
  echo "fetching micromamba"
  local release=https://github.com/mamba-org/micromamba-releases/releases/latest/download
  run_quietly curl --fail --location --retry 3 --output "$solver.partial" "$release/micromamba-linux-64"
  chmod +x "$solver.partial"
  mv "$solver.partial" "$solver"
}

# Prints the packages that environment files list.
list_packages() { sed -n 's/^ *- *\([^ #]*\).*/\1/p' "$@"; }

# make_environment DIRECTORY PACKAGE...: installs pip:NAME from PyPI, and bare:NAME from PyPI without
# its dependencies. Recreates the environment if the list has changed or the directory has moved,
# because conda environments are not relocatable.
make_environment() {
  local directory=$1 specification="$*" package conda=() pip=() bare=()
  shift
  [ "$(cat "$directory/.tandem" 2>/dev/null)" != "$specification" ] || return 0
  [ "$(uname -sm)" = "Linux x86_64" ] || fail "Tandem runs on x86-64 Linux, and this is $(uname -sm)"
  for package; do
    case $package in
      pip:*) pip+=("${package#pip:}") ;;
      bare:*) bare+=("${package#bare:}") ;;
      *) conda+=("$package") ;;
    esac
  done
  find_solver
  echo "setting up $directory, which takes a few minutes once"
  rm -rf "$directory"
  run_quietly "$solver" create --yes --prefix "$directory" --override-channels --channel conda-forge \
    "${conda[@]}"
  [ ${#pip[@]} -eq 0 ] || run_quietly "$directory/bin/python" -m pip install "${pip[@]}"
  [ ${#bare[@]} -eq 0 ] || run_quietly "$directory/bin/python" -m pip install --no-deps "${bare[@]}"
  echo "$specification" >"$directory/.tandem"
}

list_cuda_packages() {
  list_packages "$root/environment.yml" | grep -Ev '^(libtorch|gxx)='
  list_packages "$root/environment-cuda.yml"
}

make_build_environment() {
  local list
  if [ "$device" = cuda ]; then
    mapfile -t list < <(list_cuda_packages)
  else
    mapfile -t list < <(list_packages "$root/environment.yml")
  fi
  make_environment "$1" "${list[@]}"
}

# make_environment_from_file NAME FILE
make_environment_from_file() {
  local list
  mapfile -t list < <(list_packages "$root/$2")
  make_environment "$state/$1" "${list[@]}"
}

make_test_environment() { make_environment_from_file checks tests/environment.yml; }

# A separate venv, because hivemind has many dependencies. It reuses the test environment's PyTorch.
make_hivemind_environment() {
  [ ! -e "$state/hivemind/bin/hivemind-dht" ] || return 0
  run_quietly "$test_environment/bin/python" -m venv --system-site-packages "$state/hivemind"
  run_quietly "$state/hivemind/bin/python" -m pip install hivemind==1.1.12
}

# configure_build DIRECTORY [OPTION...]
configure_build() {
  local directory=$1 PATH=$environment/bin:$PATH installed=\$ORIGIN/..
  make_build_environment "$environment"
  cmp --silent "$environment/.tandem" "$directory/.tandem" && return
  rm -rf "$directory"
  # Flags from a conda environment that the user has activated would point into that one.
  run_quietly env -u CXXFLAGS -u LDFLAGS -u CMAKE_PREFIX_PATH cmake -S "$root" -B "$directory" -G Ninja \
    -DCMAKE_PREFIX_PATH="$environment/$wheels/torch;$environment" \
    -DCMAKE_INSTALL_RPATH="$installed/$wheels/nvidia/cu13/lib;$installed/$wheels/nvidia/nccl/lib;$installed/$wheels/nvidia/cudnn/lib;$installed/$wheels/torch/lib;$installed/lib" \
    -DCMAKE_CXX_COMPILER="$environment/bin/g++" -DCMAKE_CXX_COMPILER_LAUNCHER=ccache \
    -DTANDEM_CUDA="$([ "$device" = cuda ] && echo ON || echo OFF)" -DTANDEM_WERROR=ON "${@:2}"
  cp "$environment/.tandem" "$directory/.tandem"
}

# build_target [TARGET...]
build_target() {
  local PATH=$environment/bin:$PATH
  export CCACHE_BASEDIR=$root
  configure_build "$build"
  # A compiler process needs up to 1.5 GB.
  local jobs=$(($(awk '/MemAvailable/ {print $2}' /proc/meminfo) / 1500000 + 1))
  jobs=$((jobs < $(nproc) ? jobs : $(nproc)))
  ninja -C "$build" -j "$jobs" "${@:-tandem}" 9>&- 2>&1 | tee "$state/last.log" | show_progress ||
    report_failure "the build"
}

# Prints ninja's step counter, except for the steps that check for new files.
show_progress() {
  local count step end='\n'
  [ ! -t 1 ] || end='\r'
  while read -r count step; do
    [[ $count != \[*/*\] || $step == Re-* ]] || printf "building %s$end" "$count"
  done
}

# Installs Tandem into a dedicated environment, like its conda package, and links to it from PREFIX.
install_to_prefix() {
  local home=$1/libexec/tandem entry
  make_build_environment "$home"
  rm -rf "$home"/{include,share}/tandem
  run_quietly "$environment/bin/cmake" --install "$build" --prefix "$home"
  mkdir -p "$1/share/tandem"
  cp -r "$home/share/tandem/." "$1/share/tandem"
  for entry in bin/tandem share/{bash-completion/completions/tandem,fish/vendor_completions.d/tandem.fish}; do
    mkdir -p "$1/${entry%/*}"
    ln -sfnr "$home/$entry" "$1/$entry"
  done
  echo "installed $1/bin/tandem"
}
