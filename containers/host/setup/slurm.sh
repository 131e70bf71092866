# Slurm's configuration, and the cgroups that slurmd needs.

# setup_slurm main|annex
setup_slurm() {
    install -m 400 -o munge -g munge "$shared/keys/munge.key" /etc/munge/munge.key
    install -d -o munge -g munge /run/munge
    install -d -o slurm -g slurm /var/log/slurm /var/spool/slurmctld /run/slurm
    install -m 644 etc/{gres,cgroup}.conf etc/job_submit.lua /etc/slurm/
    install -m 600 -o slurm -g slurm etc/slurmdbd.conf /etc/slurm/
    if [ "$RIG_SITE" = awkward ]; then
        configure_awkward_slurm
    else
        cat etc/slurm.conf "etc/$1.conf" >/etc/slurm/slurm.conf
    fi
    mkdir -p /etc/slurm/policies
    if [ "$1" = main ] && has_rest; then setup_rest; fi
    rig-start munged
}

remove_slurm() {
    dpkg -L slurm-client | grep '^/usr/bin/.' | xargs rm -f
    rm -rf /etc/slurm
}

# slurmctld needs its cluster's accounts, and slurmd its slurmctld.
wait_for_accounts() { until [ -e "$shared/accounts-complete" ]; do sleep 0.1; done; }
wait_for_controller() { until (: </dev/tcp/controller/6817) 2>/dev/null; do sleep 0.2; done; }

setup_compute_node() {
    local minor
    name_fabric_interface
    setup_apptainer
    mkdir -p /var/spool/slurmd
    # Slurm grants and numbers GPUs without ever opening them.
    case $HOSTNAME in node02 | node03)
        for minor in 0 1 2; do mknod -m 666 /dev/gpu$minor c 195 $minor; done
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
