# Docker images: a Debian base for each suite, and the hosts' image on top of it.

base_image() { echo "slurmpool-debian:$1"; }
host_image() { echo "slurmpool-host:$suite-$(hash_of image)"; }

ensure_base_image() {
    local suite=$1
    has_image "$(base_image "$suite")" && return
    if timeout 20 docker manifest inspect "debian:$suite-slim" >/dev/null 2>&1; then
        docker pull --quiet "debian:$suite-slim"
        docker tag "debian:$suite-slim" "$(base_image "$suite")"
    else
        say "no registry answers: making Debian $suite with debootstrap"
        bootstrap_debian "$suite"
    fi
}

bootstrap_debian() {
    local suite=$1 work
    [ "$UID" = 0 ] || die "debootstrap needs root: run 'sudo containers/slurm up' once"
    if ! command -v debootstrap >/dev/null; then
        apt-get update -qq || true # One unreachable source must not stop us.
        apt-get install -qq --no-install-recommends debootstrap >/dev/null
    fi
    work=$(mktemp -d)
    # All these suites use sid's script; naming it lets an old debootstrap make a new suite.
    debootstrap --variant=minbase "$suite" "$work/root" \
        "${DEBIAN_MIRROR:-}" sid >"$work/log" 2>&1 ||
        die "debootstrap failed: $(tail -5 "$work/log")"
    tar -C "$work/root" --exclude='./var/cache/apt/archives/*.deb' -c . |
        docker import - "$(base_image "$suite")" >/dev/null
    rm -rf --one-file-system "$work"
}

# The build uses this machine's mirror, so it follows this machine's apt: where the
# mirror is a snapshot, apt is set to accept its dates.
apt_checks_dates() {
    local value=true
    eval "$(apt-config shell value Acquire::Check-Valid-Until/b 2>/dev/null)"
    echo "$value"
}

ensure_host_image() {
    has_image "$(host_image)" && return
    locked "base-$suite" ensure_base_image "$suite"
    say "building $(host_image)"
    docker build --quiet --force-rm --network=host --build-arg "BASE=$(base_image "$suite")" \
        --build-arg "CHECK_VALID_UNTIL=$(apt_checks_dates)" \
        --tag "$(host_image)" "$here/image" >/dev/null
}
