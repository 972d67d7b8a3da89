#!/bin/bash
# Runs a container: systemd as PID 1 on a minimal Debian root, in private namespaces. Run as root.
#
#   systemd_box.sh build DIR [PACKAGE...]   make DIR/root, with Debian Trixie
#   systemd_box.sh start DIR
#   systemd_box.sh run   DIR COMMAND...     run a command inside
#   systemd_box.sh stop  DIR
#
# Needs mmdebstrap, util-linux and a mounted cgroup2 tree. Copy files in through
# DIR/root, but not its run, tmp or dev, which are mount points. Outside DIR it creates
# only a child of the caller's cgroup, which `stop` removes. The container has
# loopback only, and read-only /sys and /proc/sys. It is for tests, and is not a security boundary.
set -euo pipefail

exit_with_error() { echo "systemd_box: $*" >&2; exit 1; }
[ $# -ge 2 ] || exit_with_error "usage: $0 build|start|run|stop DIR [ARG...]"
[ "$(id -u)" = 0 ] || exit_with_error "needs root"
script_path=$(realpath "$0") action=$1 work_directory=$(realpath -m "$2")
root_directory=$work_directory/root
shift 2
clean_env=(env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8 ORT_DISABLE_TELEMETRY=1)
drop_caps=(setpriv --bounding-set=-sys_module,-sys_time,-sys_rawio,-syslog,-audit_control,-audit_read,-wake_alarm)

get_start_ticks() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}'; }

# Prints the recorded pid, but only if its start time matches, since pids are reused.
get_container_pid() {
    local pid start_ticks
    [ -f "$work_directory/pid" ] && read -r pid start_ticks <"$work_directory/pid" &&
        [ -n "$start_ticks" ] && [ "$(get_start_ticks "$pid")" = "$start_ticks" ] && echo "$pid"
}

run_in_container() {
    local pid
    pid=$(get_container_pid) || exit_with_error "the container in $work_directory is not running"
    nsenter --target "$pid" --mount --pid --net --ipc --uts --cgroup --root --wd \
        "${clean_env[@]}" "${drop_caps[@]}" "$@"
}

build_root() {
    [ ! -e "$root_directory" ] || exit_with_error "$root_directory exists"
    local mirror packages=systemd,dbus,python3,procps package unit
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    [ -n "$mirror" ] || exit_with_error "apt knows no Debian source; run apt-get update"
    for package; do packages+=,$package; done
    mkdir -p "$work_directory"
    unshare --mount --propagation private \
        mmdebstrap --mode=root --variant=apt --include="$packages" \
        trixie "$root_directory" "deb $mirror trixie main"
    # These would act on the shared kernel or require a terminal.
    for unit in systemd-{sysctl,binfmt,modules-load,pstore,random-seed,remount-fs}.service \
        proc-sys-fs-binfmt_misc.{automount,mount} sys-kernel-{config,debug,tracing}.mount \
        sys-fs-fuse-connections.mount dev-hugepages.mount modprobe@.service \
        systemd-journald-audit.socket console-getty.service getty.target timers.target; do
        ln -sf /dev/null "$root_directory/etc/systemd/system/$unit"
    done
    echo box >"$root_directory/etc/hostname"
}

# Runs as pid 1 of the new namespaces; every mount below is private to them.
boot_container() {
    [ $$ = 1 ] || exit_with_error "_boot is internal and must run as pid 1, not $$"
    local host_pid node
    read -r host_pid _ </proc/self/stat
    echo "$host_pid $(get_start_ticks "$host_pid")" >"$work_directory/pid"
    mount --bind "$root_directory" "$root_directory"
    cd "$root_directory"
    mount -t proc proc proc
    mount --bind -o ro proc/sys proc/sys
    mount -t sysfs -o ro sysfs sys
    mount -t cgroup2 cgroup2 sys/fs/cgroup
    mount -t tmpfs -o mode=755 tmpfs run
    mount -t tmpfs -o mode=1777 tmpfs tmp
    mount -t tmpfs -o mode=755 tmpfs dev
    for node in null zero full random urandom tty; do cp -a "/dev/$node" dev/; done
    mkdir dev/pts dev/shm run/old
    mount -t devpts -o newinstance,ptmxmode=666,mode=620,gid=5 devpts dev/pts
    ln -s pts/ptmx dev/ptmx
    pivot_root . run/old
    hash -r
    umount --lazy /run/old
    rmdir /run/old
    exec "${clean_env[@]}" container=systemd-box "${drop_caps[@]}" \
        /lib/systemd/systemd --unit=multi-user.target
}

start_container() {
    [ -x "$root_directory/lib/systemd/systemd" ] || exit_with_error "$root_directory has no systemd; run build first"
    ! get_container_pid >/dev/null || exit_with_error "the container in $work_directory is already running"
    stop_container
    local cgroup_root cgroup state=
    cgroup_root=$(findmnt -n -t cgroup2 -o TARGET | sed -n 1p)
    [ -n "$cgroup_root" ] || exit_with_error "no cgroup2 tree is mounted"
    cgroup=$(mktemp -d "$cgroup_root$(sed -n 's/^0:://p' /proc/self/cgroup)/systemd-box.XXXXXX")
    chmod 755 "$cgroup"
    echo "$cgroup" >"$work_directory/cgroup"
    (
        echo "$BASHPID" >"$cgroup/cgroup.procs"
        exec setsid unshare --fork --pid --mount --net --cgroup --ipc --uts \
            --propagation private "$script_path" _boot "$work_directory"
    ) </dev/null >"$work_directory/log" 2>&1 &
    for _ in $(seq 120); do
        sleep 0.25
        kill -0 $! 2>/dev/null || break
        get_container_pid >/dev/null && [ "$(cat "/proc/$(get_container_pid)/comm")" = systemd ] || continue
        state=$(run_in_container systemctl is-system-running 2>/dev/null) || true
        case $state in running | degraded) echo "$state"; return ;; esac
    done
    stop_container
    exit_with_error "did not start ($state): $(cat "$work_directory/log")"
}

stop_container() {
    local pid signal cgroup
    for signal in RTMIN+4 KILL; do # RTMIN+4 asks systemd for an orderly shutdown
        pid=$(get_container_pid) || break
        kill -s "$signal" "$pid"
        for _ in $(seq 80); do get_container_pid >/dev/null || break; sleep 0.25; done
    done
    if [ -f "$work_directory/cgroup" ]; then
        cgroup=$(cat "$work_directory/cgroup")
        [[ $cgroup == */systemd-box.?????? ]] || exit_with_error "unexpected cgroup record: $cgroup"
        for _ in $(seq 20); do
            [ -d "$cgroup" ] || break
            find "$cgroup" -depth -type d -delete 2>/dev/null || sleep 0.25
        done
        [ ! -d "$cgroup" ] || exit_with_error "could not remove $cgroup"
    fi
    rm -f "$work_directory/pid" "$work_directory/cgroup"
}

case $action in
build) build_root "$@" ;;
start) start_container ;;
stop) stop_container ;;
run) run_in_container "$@" ;;
_boot) boot_container ;;
*) exit_with_error "unknown subcommand: $action" ;;
esac
