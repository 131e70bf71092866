# Interfaces beyond eth0, of the kinds that trip up `interface=` at real sites.

# ../../lib/hosts.sh plugs compute nodes into a second network once they have started.
name_fabric_interface() {
    until ip -4 -o address show eth1 2>/dev/null | grep -q .; do sleep 0.1; done
    ip link set eth1 down
    ip link set eth1 name ib0
    ip link set ib0 up
}

add_interface_without_address() {
    if ip link add ib1 type bridge; then ip link set ib1 up; fi
}
