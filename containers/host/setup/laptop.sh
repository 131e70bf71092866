# A user's own computer: `ada` there is `user` at the site, which she calls `hpc`.

address_of() { getent ahostsv4 "$1" | awk '{ print $1; exit }'; }

setup_laptop() {
    local home=/Users/ada
    id ada >/dev/null 2>&1 || useradd --uid 1002 --user-group --home-dir $home --shell /bin/bash ada
    install -d -m 700 -o ada -g ada $home $home/.ssh
    install -m 600 -o ada -g ada "$shared/keys/ada" $home/.ssh/id_ed25519
    printf 'Host hpc\n    HostName login\n    User user\n' |
        install -m 600 -o ada -g ada /dev/stdin $home/.ssh/config
    # It can send nothing but this, so no connection to it can be made either.
    ip route flush default
    ip rule add priority 100 to "$(address_of login)" ipproto tcp dport 22 lookup main
    ip rule add priority 200 prohibit
}

# On login. A code is a file in /run/codes, and works once: see one_time_code in tests/laptop.py.
require_code_of_laptop() {
    mkdir -p /run/codes
    sed -i 's|^@include common-auth|auth requisite pam_exec.so expose_authtok quiet /usr/local/sbin/rig-use-code\nauth required pam_permit.so|' \
        /etc/pam.d/sshd
    cat >/etc/ssh/sshd_config.d/z-laptop.conf <<END
Match Address $(address_of laptop)
    KbdInteractiveAuthentication yes
    AuthenticationMethods publickey,keyboard-interactive
    AllowTcpForwarding no
END
}
