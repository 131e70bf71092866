# The containers of one cluster, with their networks and volumes.

hosts=(controller login node01 node02 node03 node07)
if [ "$site" = plain ]; then hosts+=(annex01 hub laptop); fi
rig_label=slurmpool.rig=$rig

# Changes whenever running containers no longer match this checkout.
hosts_version() { echo "$(host_image) $(hash_of host lib/hosts.sh) $checkout $site" | sha256sum | cut -c1-12; }

ensure_hosts() {
    local version running
    version=$(hosts_version)
    running=$(docker ps -q --filter "label=$rig_label" --filter "label=slurmpool.version=$version" | wc -l)
    # A removed build folder leaves /out mounted on nothing, and a killed test may leave its fault.
    if [ "$running" = "${#hosts[@]}" ] && [ -d "$checkout/build/out" ] && wait_until_ready 45; then
        return
    fi
    remove_hosts
    start_hosts "$version"
    wait_until_ready 120 && return
    show_logs
    die "$rig did not come up"
}

start_hosts() {
    local host network
    say "starting $rig ($suite)"
    mkdir -p "$checkout/build/out"
    for network in "$rig" "$rig-fabric"; do
        docker network inspect "$network" >/dev/null 2>&1 ||
            docker network create --internal --label "$rig_label" "$network" >/dev/null
    done
    docker volume create --label "$rig_label" "$rig-home" >/dev/null
    docker volume create --label "$rig_label" "$rig-shared" >/dev/null
    for host in "${hosts[@]}"; do start_host "$host" "$1"; done
}

start_host() {
    local host=$1 version=$2
    local files=(-v "$software_volume:/opt/sw:ro" -v "$rig-home:/home")
    # It has the same Python, under another path.
    [ "$host" = laptop ] && files=(-v "$software_volume:/opt/laptop:ro")
    # SYS_ADMIN, /dev/fuse and the security options are for cgroups and Apptainer;
    # NET_ADMIN lets tests cut a link. Busy folders are volumes, which beat image layers.
    docker run --detach --init --name "$rig-$host" --hostname "$host" \
        --label "$rig_label" --label "slurmpool.version=$version" \
        --network "$rig" --network-alias "$host" \
        --cap-add SYS_ADMIN --cap-add SYS_NICE --cap-add SYS_PTRACE --cap-add NET_ADMIN \
        --device /dev/fuse --cgroupns=private --shm-size 2g \
        --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
        --security-opt systempaths=unconfined \
        -v "$checkout:/src:ro" -v "$checkout/build/out:/out" "${files[@]}" \
        -v "$rig-shared:/var/lib/rig" -v /tmp -v /var/log -v /var/spool \
        --env "RIG_HOSTS=${hosts[*]}" --env "RIG_SITE=$site" \
        "$(host_image)" /src/containers/host/boot >/dev/null
    case $host in node* | annex*) docker network connect "$rig-fabric" "$rig-$host" ;; esac
}

wait_until_ready() {
    docker exec "$rig-login" timeout "$1" /src/containers/host/bin/rig-wait
}

show_logs() {
    local host
    for host in "${hosts[@]}"; do
        echo "--- $host"
        docker logs --tail 10 "$rig-$host" || true
        docker exec "$rig-$host" sh -c 'tail -n 10 /var/log/slurm/*.log' || true
    done >&2
}

# Hosts come and go one at a time: otherwise Docker 20.10 can miscount a network's
# endpoints, and then refuses to remove it.
remove_hosts() {
    docker ps -aq --filter "label=$rig_label" | xargs -r -n1 docker rm --force --volumes >/dev/null
    docker network ls -q --filter "label=$rig_label" | xargs -r docker network rm >/dev/null ||
        say "Docker kept a network of $rig; the next 'up' will use it again"
    docker volume ls -q --filter "label=$rig_label" | xargs -r docker volume rm >/dev/null
}
