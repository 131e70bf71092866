# slurmrestd on port 6820, for tokens from `scontrol token`.

has_rest() { [ -x /usr/sbin/slurmrestd ] && compgen -G '/usr/lib/*/slurm*/auth_jwt.so' >/dev/null; }

# Every host gets the same configuration, but only the controller has the key.
setup_rest() {
    local key=/var/spool/slurmctld/jwt.key file
    for file in /etc/slurm/slurm{,dbd}.conf; do
        printf '%s\n' AuthAltTypes=auth/jwt "AuthAltParameters=jwt_key=$key" >>"$file"
    done
    if [ "$HOSTNAME" = controller ]; then
        head -c 32 /dev/urandom | install -m 600 -o slurm -g slurm /dev/stdin "$key"
    fi
}

start_rest() {
    # It refuses to run as root or as Slurm's user.
    id slurmrestd >/dev/null 2>&1 || useradd --system --user-group slurmrestd
    SLURM_JWT=daemon setpriv --reuid slurmrestd --regid slurmrestd --clear-groups \
        slurmrestd -a rest_auth/jwt 0.0.0.0:6820 >/var/log/slurm/slurmrestd.log 2>&1 &
    until ss -Hltn 'sport = :6820' | grep -q .; do sleep 0.1; done
}
