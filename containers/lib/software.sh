# The volume behind /opt/sw. ../software/build fills it, from inside a container.

# The builder runs micromamba, so it must be a Linux binary of this machine's kind.
find_micromamba() {
    command -v micromamba && return
    local folder=$checkout/build/micromamba platform=linux-64
    [ "$(uname -m)" = aarch64 ] && platform=linux-aarch64
    if [ ! -x "$folder/bin/micromamba" ]; then
        mkdir -p "$folder"
        # micromamba's own download address, which leads to conda-forge's package.
        curl -fsSL "https://micro.mamba.pm/api/micromamba/$platform/latest" |
            tar -xj -C "$folder" bin/micromamba || die "could not fetch micromamba: put it on PATH"
    fi
    echo "$folder/bin/micromamba"
}

find_certificates() {
    local file
    for file in "${SSL_CERT_FILE:-}" /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt; do
        [ -f "$file" ] && echo "$file" && return
    done
    die "found no CA bundle: set SSL_CERT_FILE"
}

software_has_stamp() {
    local check=(test -e "/opt/sw/.stamps/$1")
    # Asking a running host is several times as fast as starting a container.
    docker exec "$rig-login" "${check[@]}" 2>/dev/null ||
        docker run --rm --network=none -v "$software_volume:/opt/sw:ro" "$(base_image trixie)" "${check[@]}"
}

# ensure_software main|oldest|large
ensure_software() {
    local part=$1 stamp micromamba certificates
    stamp=$part-$(hash_of software requirements.txt)
    locked base-trixie ensure_base_image trixie
    software_has_stamp "$stamp" && return
    micromamba=$(find_micromamba)
    certificates=$(find_certificates)
    docker run --rm --init --network=host -v /tmp -v /opt \
        -v "$software_volume:/opt/sw" -v "$software_volume-cache:/mnt" \
        -v "$here:/containers:ro" -v "$micromamba:/media/micromamba:ro" \
        -v "$certificates:/media/ca.crt:ro" \
        "$(base_image trixie)" /containers/software/build "$part" "$stamp" >&2
}
