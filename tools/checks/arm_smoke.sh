#!/bin/bash
# Runs Debian's arm64 Python with aarch64 wheels under qemu-user, as the Pi CPUs:
# cortex-a53 (Pi 3), cortex-a72 (Pi 4), cortex-a76 (Pi 5).
#
#   arm_smoke.sh build DIR REQUIREMENT...  with Trixie's Python
#   arm_smoke.sh run   DIR PYTHON-ARG...   once per CPU in CPUS
#
# Needs mmdebstrap and pip. Everything is unpacked under DIR: no package is
# installed and no binfmt handler is registered, so the emulated Python cannot
# start child Pythons. It finds illegal instructions and ABI mismatches; its
# timings say nothing about a Pi.
set -euo pipefail
export ORT_DISABLE_TELEMETRY=1

exit_with_error() { echo "arm_smoke: $*" >&2; exit 1; }
[ $# -ge 3 ] || exit_with_error "usage: $0 build|run DIR ARG..."
suite=trixie python_version=3.13 glibc_minor_version=41
action=$1 work_directory=$(realpath -m "$2")
shift 2

extract_packages() { # SUITE ARCH PACKAGES DIRECTORY
    [ ! -e "$4.done" ] || return 0
    local mirror
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    [ -n "$mirror" ] || exit_with_error "apt knows no Debian source; run apt-get update"
    mmdebstrap --variant=extract --architectures="$2" --include="$3" "$1" "$4" "deb $mirror $1 main"
    touch "$4.done"
}

build_sysroot() {
    local platform_options=(--platform manylinux2014_aarch64) minor
    mkdir -p "$work_directory"
    extract_packages "$suite" "$(dpkg --print-architecture)" qemu-user "$work_directory/qemu" # statically linked
    extract_packages "$suite" arm64 "python$python_version,libstdc++6" "$work_directory/$suite"
    [ -e "$work_directory/$suite/lib" ] || ln -s usr/lib "$work_directory/$suite/lib"
    for minor in $(seq 17 "$glibc_minor_version"); do platform_options+=(--platform "manylinux_2_${minor}_aarch64"); done
    rm -rf "$work_directory/wheels"
    python3 -m pip install --quiet --no-compile --no-warn-conflicts --target "$work_directory/wheels" --only-binary=:all: \
        --python-version "$python_version" "${platform_options[@]}" "$@"
    touch "$work_directory/built"
}

run_emulated_python() {
    local cpu status=0
    [ -f "$work_directory/built" ] || exit_with_error "$work_directory/built is missing; run build first"
    for cpu in ${CPUS:-cortex-a53 cortex-a72 cortex-a76}; do
        echo "== $cpu" >&2
        PYTHONHOME=$work_directory/$suite/usr PYTHONPATH=$work_directory/wheels${PYTHONPATH:+:$PYTHONPATH} PYTHONNOUSERSITE=1 \
            "${QEMU:-$work_directory/qemu/usr/bin/qemu-aarch64}" -cpu "$cpu" -L "$work_directory/$suite" \
            "$work_directory/$suite/usr/bin/python$python_version" "$@" || { echo "$cpu: exit $?" >&2; status=1; }
    done
    return $status
}

case $action in
build) build_sysroot "$@" ;;
run) run_emulated_python "$@" ;;
*) exit_with_error "unknown subcommand: $action" ;;
esac
