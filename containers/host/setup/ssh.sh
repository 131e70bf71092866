# sshd keeps Debian's configuration, with its default limits on sessions and start-ups.

setup_ssh() {
    install -m 600 "$shared/keys/$HOSTNAME" /etc/ssh/ssh_host_ed25519_key
    install -m 644 "$shared/keys/known_hosts" /etc/ssh/ssh_known_hosts
    install -m 644 etc/sshd.conf /etc/ssh/sshd_config.d/rig.conf
    install -m 644 etc/pam-sshd /etc/pam.d/sshd
    mkdir -p /run/sshd
}

adopt_ssh_sessions() {
    echo 'account required pam_slurm_adopt.so' >>/etc/pam.d/sshd
}
