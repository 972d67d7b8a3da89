# Shared by install and bundle.
set -euo pipefail
umask 022
export ORT_DISABLE_TELEMETRY=1 PIP_DISABLE_PIP_VERSION_CHECK=1 DEBIAN_FRONTEND=noninteractive
source_root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
python=/usr/bin/python3
packages=(python3-venv python3-numpy python3-systemd)
camera_packages=(python3-picamera2 python3-libgpiod)
# PyPI's PyTorch depends on gigabytes of CUDA libraries. The CPU builds of this index sort above it.
training_pip_options=(--extra-index-url https://download.pytorch.org/whl/cpu)

log_message() { echo "$*" >&2; }
exit_with_error() { log_message "error: $*"; exit 1; }

# Prints the release and architecture, such as trixie/arm64.
get_system_id() { (. /etc/os-release && echo "${VERSION_CODENAME:-unknown}/$(dpkg --print-architecture)"); }

require_root() { [ "$(id -u)" = 0 ] || exit_with_error "run this with sudo"; }

require_system() {
    case $(get_system_id) in
    trixie/arm64 | trixie/amd64) ;;
    bookworm/*)
        exit_with_error "Bookworm has Python 3.11, and this release needs 3.13. Nothing was changed." \
            "Upgrade to 64-bit Raspberry Pi OS Trixie, as CHANGELOG.md describes, and run this again."
        ;;
    *) exit_with_error "this needs 64-bit Raspberry Pi OS Trixie, and the system is $(get_system_id)" ;;
    esac
}

# install_packages PACKAGE...: installs those that are missing. `apt_options` may point apt at a bundle.
apt_options=()
install_packages() {
    local package missing=()
    for package; do
        [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    log_message "Installing ${missing[*]}"
    apt-get "${apt_options[@]}" -qq update
    require_available_packages "${missing[@]}"
    apt-get "${apt_options[@]}" -qq -o DPkg::Lock::Timeout=120 install --no-install-recommends "${missing[@]}" >/dev/null
}

require_available_packages() {
    local package
    for package; do
        [ -z "$(apt-cache "${apt_options[@]}" madison "$package")" ] || continue
        [[ " ${camera_packages[*]} " = *" $package "* ]] || exit_with_error "apt cannot find $package"
        exit_with_error "apt cannot find $package, which comes with Raspberry Pi OS and not with plain Debian." \
            "With --no-cameras, only the replay and simulated readers will work."
    done
}

# make_environment DIRECTORY: creates a venv with access to apt's packages. DIRECTORY/pins.txt pins numpy to apt's version,
# without which picamera2 fails to import.
make_environment() {
    "$python" -m venv --system-site-packages "$1"
    "$python" -I -c 'import numpy; print(f"numpy=={numpy.__version__}")' >"$1/pins.txt"
}
