# What all hosts must agree on. The controller makes it and the others wait.

make_keys_and_homes() {
    local keys=$shared/keys host user
    [ -e "$keys/complete" ] && return
    mkdir -p "$keys"
    (umask 077 && head -c 128 /dev/urandom >"$keys/munge.key")
    for host in $RIG_HOSTS; do
        ssh-keygen -q -t ed25519 -N '' -C '' -f "$keys/$host"
        echo "$host $(cat "$keys/$host.pub")" >>"$keys/known_hosts"
    done
    for user in user other; do
        install -d -m 700 "/home/$user" "/home/$user/.ssh"
        ssh-keygen -q -t ed25519 -N '' -C "$user" -f "/home/$user/.ssh/id_ed25519"
        install -m 600 "/home/$user/.ssh/id_ed25519.pub" "/home/$user/.ssh/authorized_keys"
        chown -R "$user:" "/home/$user"
    done
    ssh-keygen -q -t ed25519 -N '' -C ada -f "$keys/ada"
    cat "$keys/ada.pub" >>/home/user/.ssh/authorized_keys
    touch "$keys/complete"
}
