# Settings and small helpers for the other files here.

suite=${SLURM_SUITE:-trixie}
site=${SLURM_SITE:-plain}
rig=${SLURM_RIG:-slurmpool}
checkout=$(dirname "$here")
software_volume=slurmpool-software

say() { echo "slurm: $*" >&2; }
die() { say "$@"; exit 1; }

# One hash of the names and contents of the given files and folders of containers/.
hash_of() {
    (cd "$here" && find "$@" -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum) |
        sha256sum | cut -c1-12
}

has_image() { docker image inspect "$1" >/dev/null 2>&1; }

# Runs a command while no other `up` does the same job: clusters share images and software.
locked() {
    local lock=${TMPDIR:-/tmp}/slurmpool-$UID-$1.lock
    shift
    (
        flock 9
        "$@" 9>&-
    ) 9>"$lock"
}
