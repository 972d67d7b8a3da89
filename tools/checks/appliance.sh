# Shared by check_appliance and check_fleet. Leaves a container root with a bundle and no installation in DIRECTORY.
. "$(dirname "${BASH_SOURCE[0]}")/../environment.sh"
[ $# = 1 ] || { echo "usage: $0 DIRECTORY" >&2; exit 2; }
work_directory=$(cd "$OLDPWD" && realpath -m "$1") service_name=raspireader-pad
root_directory=$work_directory/root config_path=$work_directory/root/etc/raspireader-pad/config.toml
override_directory=$root_directory/etc/systemd/system/$service_name.service.d
install_command=(/srv/bundle/deploy/install --no-cameras)

run_in_container() { tools/checks/systemd_box.sh run "${container_directory:-$work_directory}" "$@"; }
get_unit_property() { run_in_container systemctl show -P "$1" "$service_name"; }
expect_failure() { ! "$@"; }
output_contains() { [[ $("${@:2}" 2>&1) = *"$1"* ]]; }
wait_until() { for _ in $(seq 120); do "$@" && return; sleep 1; done; return 1; }
request_verdict_as() { run_in_container runuser -u "$1" -- "/usr/local/bin/$service_name" ask --allow-simulated --timeout 60 "${@:2}"; }
run_cli() { run_in_container "/usr/local/bin/$service_name" "$@"; }
run_check() {
    if "${@:2}"; then echo "ok: $1"; return; fi
    echo "FAILED: $1"
    run_in_container journalctl -u "$service_name" -n 30 --no-pager
    exit 1
}

# The bundle is built in a copy of the container that has network access, as it would be on a connected Pi.
make_bundle() {
    local build_root=$work_directory/build-root file
    [ -d "$build_root" ] || cp -a "$root_directory" "$build_root"
    rm -rf "$build_root/src" "$build_root/srv/bundle" "$root_directory/srv/bundle"
    mkdir "$build_root/src"
    cp -r deploy systemd raspireader_pad models pyproject.toml README.md CHANGELOG.md LICENSE "$build_root/src"
    # Installing ca-certificates rebuilds its list, so the host's additional certificate authorities are copied too.
    for file in /etc/{resolv.conf,hosts,ssl/certs/ca-certificates.crt} /usr/local/share/ca-certificates; do
        [ ! -e "$file" ] || cp -rL --parents --remove-destination "$file" "$build_root"
    done
    chroot "$build_root" /src/deploy/bundle /srv/bundle --no-cameras
    mv "$build_root/srv/bundle" "$root_directory/srv/"
}

install_packages mmdebstrap
[ -d "$root_directory" ] || tools/checks/systemd_box.sh build "$work_directory"
[ -n "${KEEP_BUNDLE:-}" ] || make_bundle
rm -rf "${root_directory:?}"/{etc,var/lib,opt}/"$service_name" "$root_directory/etc/systemd/system/"{,*.wants/}"$service_name".service* "$root_directory"/var/log/journal/*
