# Creates the environments under .env/. Sourced by ./run, which sets $root and defines die.

envs=$root/.env

# create_with_rattler PREFIX SPEC...
create_with_rattler() {
  local client=$envs/rattler-0.30.0
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
    die "set-up needs micromamba, mamba, conda or Python 3.10 or newer; install one of them"
  if [[ ! -d $client ]]; then
    local pip=(python3 -m pip)
    if ! "${pip[@]}" --version &>/dev/null; then
      python3 -m venv --clear "$envs/pip" &>/dev/null ||
        die "python3 has neither pip nor venv; install one of them, or micromamba"
      pip=("$envs/pip/bin/python" -m pip)
    fi
    rm -rf "$client.part"
    PIP_ROOT_USER_ACTION=ignore "${pip[@]}" install --quiet --no-user --only-binary :all: \
      --target "$client.part" "py-rattler==${client##*-}" || return
    mv "$client.part" "$client"
  fi
  PYTHONPATH=$client python3 "$root/tools/create_env.py" "$@"
}

# create_env FILE PREFIX. FILE ends with its dependencies, one a line. They are passed as arguments
# because `conda env create` cannot leave out the user's own channels, whose builds do not mix with
# conda-forge's.
create_env() {
  local client specs wheels
  mapfile -t specs < <(sed -nE '/^dependencies:/,$ s/^  - ([^ :]+)( .*)?$/\1/p' "$1")
  mapfile -t wheels < <(sed -nE '/^  - pip:/,$ s/^   +- ([^ ]+).*/\1/p' "$1")
  if client=$(type -P micromamba || type -P mamba || type -P "${CONDA_EXE:-conda}"); then
    "$client" create --yes --quiet --prefix "$2" --override-channels -c conda-forge "${specs[@]}"
  else
    create_with_rattler "$2" "${specs[@]}"
  fi || return
  ((${#wheels[@]} == 0)) || PIP_ROOT_USER_ACTION=ignore "$2/bin/python" -m pip install --quiet "${wheels[@]}"
}

# build_xgrammar PREFIX. It needs the build environment on PATH.
build_xgrammar() {
  local recipe=$root/tools/xgrammar work=$1/work
  create_env "$recipe/download.yml" "$work/python" &&
    "$work/python/bin/python" -m pip download --quiet --no-deps --no-binary xgrammar \
      --no-build-isolation --requirement "$recipe/requirements.txt" --dest "$work" &&
    tar --extract --file "$work"/xgrammar-*.tar.gz --one-top-level="$work/source" \
      --strip-components 1 --no-same-owner &&
    cmake --log-level=WARNING -S "$recipe" -B "$work/build" -G Ninja -DSOURCE="$work/source" \
      -DCMAKE_CXX_COMPILER="$envs/build/bin/g++" -DCMAKE_INSTALL_PREFIX="$1" \
      -DCMAKE_INSTALL_MESSAGE=NEVER &&
    ninja -C "$work/build" -j"$(nproc)" install &&
    rm -rf "$work"
}

has_env() { [[ -f $envs/$1/.stamp ]]; }

# ensure NAME WHAT RECIPE COMMAND...: unless .env/NAME was made from the text RECIPE, makes it anew
# with `COMMAND... PREFIX`.
ensure() {
  local prefix=$envs/$1 stamp
  # The stamp is written last, so an interrupted set-up starts again. It holds the path because
  # an environment stops working when it is moved.
  stamp=$prefix$'\n'$3
  if has_env "$1"; then
    [[ $(<"$prefix/.stamp") == "$stamp" ]] && return
    # Packages keep their files' old dates, so ninja would not see that a header has changed.
    [[ $1 == test ]] || rm -rf "$root/build"
  fi
  echo "Installing $2 into .env/$1"
  rm -rf "$prefix"
  "${@:4}" "$prefix" ||
    die "could not install $2; check the network and the free disk space, and retry"
  echo "$stamp" >"$prefix/.stamp"
}

# ensure_env NAME FILE: makes .env/NAME match FILE.
ensure_env() { ensure "$1" "the packages of $2" "$(<"$root/$2")" create_env "$root/$2"; }

ensure_xgrammar() {
  ensure xgrammar xgrammar "$(cat "$root"/tools/xgrammar/{requirements.txt,CMakeLists.txt})" \
    build_xgrammar
}
