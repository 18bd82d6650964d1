# Sourced after environment.sh, by the tools that need compilers or interpreters from conda-forge.

# Installs the packages into FOLDER, unless they are there already.
conda_install() (
  folder=$1 packages=("${@:2}")
  hold_lock "$folder.lock"
  [ -e "$folder/ready" ] && [ "$(cat "$folder/ready")" = "${packages[*]}" ] && return
  command -v micromamba >/dev/null ||
    fail "micromamba must be on PATH, to fetch these from conda-forge: ${packages[*]}." \
      "See https://mamba.readthedocs.io for how to install it."
  echo "Installing from conda-forge: ${packages[*]}" >&2
  rm -rf "$folder"
  micromamba create --quiet --yes --no-pyc --prefix "$folder" \
    --override-channels --channel conda-forge "${packages[@]}" >&2 ||
    fail "micromamba could not install ${packages[*]}"
  echo "${packages[*]}" >"$folder/ready"
)

# Prints the path of a CPython of this version, with the GIL: from PATH, pyenv or conda-forge.
find_python() {
  local version=$1 fetched=$PWD/build/conda/python$1 candidate
  local probe='import ensurepip, sys
assert (sys.implementation.name, sys.abiflags) == ("cpython", "")
assert "%d.%d" % sys.version_info[:2] == sys.argv[1]
print(sys.executable)'
  for candidate in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
    "$candidate" -c "$probe" "$version" 2>/dev/null && return
  done
  conda_install "$fetched" "python=$version" "python_abi=$version=*_cp${version/./}" || return
  echo "$fetched/bin/python"
}
