# Slurm's configuration, and the cgroups that slurmd needs.

setup_slurm() {
    install -m 400 -o munge -g munge "$shared/keys/munge.key" /etc/munge/munge.key
    install -d -o munge -g munge /run/munge
    install -d -o slurm -g slurm /var/log/slurm /var/spool/slurmctld /run/slurm
    install -m 644 etc/{slurm,gres,cgroup}.conf /etc/slurm/
}

setup_compute_node() {
    mkdir -p /var/spool/slurmd
    # Slurm grants and numbers GPUs without ever opening them.
    case $HOSTNAME in node02 | node03)
        mknod -m 666 /dev/gpu0 c 195 0
        mknod -m 666 /dev/gpu1 c 195 1
        ;;
    esac
    if [ -e /sys/fs/cgroup/cgroup.controllers ]; then setup_cgroup_v2; else setup_cgroup_v1; fi
}

setup_cgroup_v1() {
    local folder
    for folder in $(findmnt -n -l -t cgroup -o TARGET); do
        mount -o remount,bind,rw "$folder"
    done
}

# Does what systemd would: only a cgroup with no processes can hand its controllers down.
setup_cgroup_v2() {
    local root=/sys/fs/cgroup pid folder
    mount -o remount,bind,rw "$root"
    mkdir -p "$root/init.scope" "$root/system.slice"
    for pid in $(<"$root/cgroup.procs"); do
        echo "$pid" >"$root/init.scope/cgroup.procs" || true # It may have ended.
    done
    for folder in "$root" "$root/system.slice"; do
        sed -E 's/[^ ]+/+&/g' "$folder/cgroup.controllers" >"$folder/cgroup.subtree_control"
    done
    echo IgnoreSystemd=yes >>/etc/slurm/cgroup.conf
}
