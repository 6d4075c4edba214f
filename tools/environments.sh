# Creates the conda environments under .env/. Sourced by ./run, which sets $root and defines die.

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

has_env() { [[ -f $envs/$1/.stamp ]]; }

# ensure_env NAME FILE: makes .env/NAME match FILE.
ensure_env() {
  local prefix=$envs/$1 file=$root/$2 stamp
  # The stamp is written last, so an interrupted set-up starts again. It holds the path because
  # an environment stops working when it is moved.
  stamp=$prefix$'\n'$(<"$file")
  if has_env "$1"; then
    [[ $(<"$prefix/.stamp") == "$stamp" ]] && return
    # Packages keep their files' old dates, so ninja would not see that a header has changed.
    [[ $1 == test ]] || rm -rf "$root/build"
  fi
  echo "Installing the packages of $2 into .env/$1"
  rm -rf "$prefix"
  create_env "$file" "$prefix" ||
    die "could not install the packages of $2; check the network and the free disk space, and retry"
  echo "$stamp" >"$prefix/.stamp"
}
