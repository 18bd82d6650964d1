# Sourced after environment.sh, by the tools that need compilers or interpreters from conda-forge.

# Installs the packages into FOLDER, unless they are there already. Options may come among them.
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

# Prints the path of a CPython of this version, such as 3.12 or the free-threaded 3.14t: from PATH,
# pyenv or conda-forge.
find_python() {
  local version=$1 number=${1%t} fetched=$PWD/build/conda/python$1 candidate
  local probe='import ensurepip, sys
assert sys.implementation.name == "cpython"
assert "%d.%d" % sys.version_info[:2] + sys.abiflags == sys.argv[1]
print(sys.executable)'
  for candidate in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$number".*/bin/python; do
    "$candidate" -c "$probe" "$version" 2>/dev/null && return
  done
  conda_install "$fetched" "python=$number" "python_abi=$number=*_cp${version/./}" || return
  echo "$fetched/bin/python"
}

# Fetches GCC for this processor, the wheels' C library and Python 3.9. Sets `toolchain` to their
# folder, and `compilers` to what the path of each of GCC's programs begins with.
install_toolchain() {
  local platform=linux-64 gcc=12
  toolchain=$PWD/build/conda/toolchain
  [ "$1" = x86_64 ] || platform=linux-$1 gcc=14 toolchain+=-$1
  conda_install "$toolchain" "gxx_impl_$platform=$gcc" "sysroot_$platform=$glibc" python=3.9
  # conda-forge's GCC would put its own folder into the rpath of all that it links.
  sed -i 's/%{!static:-rpath [^}]*}//' "$toolchain"/lib/gcc/*/*/specs
  compilers=$toolchain/bin/$1-conda-linux-gnu
}

# Writes the FILE by which meson builds for aarch64, with that toolchain and the current Python.
write_cross_file() {
  cat >"$1" <<END
[binaries]
c = '$compilers-gcc'
cpp = '$compilers-g++'
ar = '$compilers-gcc-ar'
strip = '$compilers-strip'
python = '$(command -v python)'

[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
END
}
