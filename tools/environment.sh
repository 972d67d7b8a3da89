# Shared by the commands under tools/. It changes to the checkout's root directory.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export ORT_DISABLE_TELEMETRY=1

# Installs those of the named Debian packages that are missing.
install_packages() {
    local package missing=() sudo_prefix=()
    for package; do
        [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || sudo_prefix=(sudo)
    echo "Installing ${missing[*]}" >&2
    "${sudo_prefix[@]}" apt-get update -qq
    "${sudo_prefix[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

# install_node_packages DIRECTORY: its package.json states the version of Node.js, which npm enforces.
install_node_packages() {
    if ! command -v npm >/dev/null; then
        echo "error: install Node.js 26 (https://nodejs.org/), which $1 needs" >&2
        exit 1
    fi
    (cd "$1" && npm install --ignore-scripts --no-audit --no-fund --loglevel error >&2)
}

# find_python VERSION: prints the path of an interpreter of that version on PATH.
find_python() {
    local name
    for name in "python$1" python3; do
        "$name" -c 'import sys; print(sys.executable) if sys.version.startswith(sys.argv[1] + ".") else sys.exit(1)' \
            "$1" 2>/dev/null && return
    done
    return 1
}

# Prints the path of uv, which is installed into .venv-uv if PATH has none.
find_uv() {
    local directory=$PWD/.venv-uv
    command -v uv && return
    if [ ! -x "$directory/bin/uv" ]; then
        command -v python3 >/dev/null || return 1
        # Outside the checkout, where .python-version cannot make pyenv refuse to run python3.
        (cd / && python3 -c 'import ensurepip' 2>/dev/null) || install_packages python3-venv
        (cd / && python3 -m venv "$directory" && "$directory/bin/pip" install --quiet uv) >/dev/null 2>&1 || return 1
    fi
    echo "$directory/bin/uv"
}

# obtain_python UV VERSION: prints the path of an interpreter that uv finds or downloads.
obtain_python() {
    { "$1" python find --system "$2" || { "$1" python install --quiet --no-bin "$2" && "$1" python find --system "$2"; }; } 2>/dev/null
}

# make_environment DIRECTORY PIP-ARGUMENT...: does nothing if DIRECTORY already holds those requirements.
make_environment() {
    local directory=$1 requirements_hash version uv python
    shift
    requirements_hash=$({ pwd; echo "$*"; cat pyproject.toml .python-version; } | sha256sum)
    [ "$(cat "$directory/stamp" 2>/dev/null)" != "$requirements_hash" ] || return 0
    version=$(<.python-version)
    if ! { uv=$(find_uv) && python=$(find_python "$version" || obtain_python "$uv" "$version" || find_python 3.13); }; then
        echo "error: install Python $version with pip and venv, or install uv (https://docs.astral.sh/uv/)" >&2
        exit 1
    fi
    echo "Setting up $directory with $python" >&2
    "$uv" venv --quiet --clear --seed --python "$python" "$directory"
    # PyTorch's own index has the CPU build. PyPI's build brings gigabytes of CUDA, so it is the fallback.
    local install_command=("$uv" pip install --quiet --python "$directory" "$@")
    "${install_command[@]}" --torch-backend cpu 2>/dev/null || "${install_command[@]}"
    echo "$requirements_hash" >"$directory/stamp"
}
