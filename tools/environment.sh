# Sourced by the other tools, from the top of the checkout. PYTHON picks the interpreter.
# A tool that wants an environment of its own sets `python` and `work` before it enters.
python=${PYTHON:-python3}
work=$PWD/build/$("$python" -c 'import sys; print("py%d.%d" % sys.version_info[:2] + sys.abiflags)')

fail() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# Takes the lock FILE, until this shell and what it started have ended.
hold_lock() {
  local descriptor
  case ${DEVBUF_HELD_LOCKS:-} in *"<$1>"*) return ;; esac
  mkdir -p "${1%/*}"
  exec {descriptor}>"$1"
  if ! flock -n "$descriptor"; then
    echo "Waiting for another tool, which holds $1" >&2
    flock "$descriptor"
  fi
  export DEVBUF_HELD_LOCKS="${DEVBUF_HELD_LOCKS:-}<$1>"
}

# Bytecode is cached under build/, even where the caller has turned caching off to keep the source
# tree clean: many tests start a process, and each would compile pytest and NumPy again.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$PWD/build/bytecode

# Compiling every module in advance would take longer than the installation.
pip_install() {
  python -m pip install --quiet --no-compile "$@"
}

# Makes and enters a virtual environment with the build requirements and the named dependency groups.
enter_environment() {
  enter_environment_with build "$@"
}

# The same with only the named groups, of which `build` stands for the build requirements.
enter_environment_with() {
  local venv=$work/venv group missing=() arguments=() requirements
  mkdir -p "$work"
  {
    flock 9
    [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
    export PATH=$venv/bin:$PATH
    for group in "$@"; do
      cmp -s pyproject.toml "$venv/installed-$group" && continue
      missing+=("$group")
      if [ "$group" = build ]; then
        mapfile -t requirements < <(sed -n '/^requires = \[/,/^]/s/^ *"\(.*\)",$/\1/p' pyproject.toml)
        arguments+=("${requirements[@]}" ninja)
      else
        arguments+=(--group "$group")
      fi
    done
    if [ ${#missing[@]} -gt 0 ]; then
      echo "Installing requirements: ${missing[*]}" >&2
      pip_install 'pip>=25.1' # for --group
      pip_install "${arguments[@]}"
      for group in "${missing[@]}"; do cp pyproject.toml "$venv/installed-$group"; done
    fi
  } 9>"$work/venv.lock"
}

# Builds in $work/NAME, with any further meson options, and installs into the environment.
# No other tool replaces that installation until this one has ended.
install_devbuf() {
  local folder=$work/$1 option options=()
  for option in "${@:2}"; do options+=("-Csetup-args=$option"); done
  hold_lock "$work/devbuf.lock"
  echo "Building devbuf" >&2
  pip_install --no-build-isolation --no-deps --force-reinstall "-Cbuild-dir=$folder" "${options[@]}" .
}

# Builds only the test driver and the C++ tests, in FOLDER, with any further meson options.
build_test_targets() {
  echo "Building the test driver and the C++ tests" >&2
  local pick='import json, os, sys
for target in json.load(sys.stdin):
    path = os.path.relpath(target["filename"][0], sys.argv[1])
    if target["build_by_default"] and path.startswith("tests/"):
        print(path)'
  {
    meson setup --reconfigure "$1" -Dtests=true -Db_lto=false -Doptimization=0 "${@:2}" &&
      meson introspect --targets "$1" | python -c "$pick" "$1" | xargs ninja -C "$1"
  } >"$1.log" 2>&1 || { cat "$1.log" >&2 && fail "the build failed"; }
}

# The oldest C library on which the wheels run.
glibc=2.28

# Prints the tag of the wheel that `tools/wheel TARGET` makes.
wheel_tag() {
  local system=manylinux_${glibc/./_}
  case $1 in
    3.*t) echo "cp${1//[.t]/}-cp${1/./}-${system}_x86_64" ;;
    *) echo "cp39-abi3-${system}_$1" ;;
  esac
}

# Sets `wheel` and `sdist` to what `tools/wheel [TARGET]` made.
find_distributions() {
  local tag
  tag=$(wheel_tag "${1:-x86_64}")
  local found=("$PWD"/dist/devbuf-*-"$tag".whl "$PWD"/dist/devbuf-*.tar.gz)
  [ ${#found[@]} = 2 ] && [ -f "${found[0]}" ] && [ -f "${found[1]}" ] ||
    fail "dist/ must hold one $tag wheel and one sdist: run tools/wheel${1:+ $1} first"
  wheel=${found[0]} sdist=${found[1]}
}
