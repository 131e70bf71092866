#!/bin/sh
# Installs what every host needs, on any supported Debian suite.
set -eu
export DEBIAN_FRONTEND=noninteractive

# Before the packages, so that these ids are the same in every suite.
useradd --uid 1000 --user-group --shell /bin/bash --password '*' user
useradd --uid 1001 --user-group --shell /bin/bash --password '*' other

printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod +x /usr/sbin/policy-rc.d
printf '%s\n' force-unsafe-io 'path-exclude=/usr/share/doc/*' 'path-exclude=/usr/share/locale/*' \
    >/etc/dpkg/dpkg.cfg.d/small-and-fast

apt-get update -qq -o "Acquire::Check-Valid-Until=$CHECK_VALID_UNTIL"
# Older suites have the JWT plugin elsewhere, or not at all.
optional=$(apt-cache search --names-only '^(slurmrestd|slurm-wlm-(jwt|mysql)-plugin)$' | cut -d' ' -f1)
# shellcheck disable=SC2086
apt-get install -qq --no-install-recommends \
    slurmctld slurmd slurmdbd slurm-client libpam-slurm-adopt munge $optional \
    mariadb-server openssh-server openssh-client environment-modules \
    fuse3 fuse2fs iproute2 procps socat curl tzdata netbase tcsh \
    openmpi-bin libopenmpi-dev gcc libc6-dev >/dev/null

apt-get clean
# Keys are made for each cluster, and the database when the controller starts.
rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* /etc/munge/munge.key /var/lib/mysql/*
