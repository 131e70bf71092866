# What SLURM_SITE=awkward changes.

setup_awkward_host() {
    usermod --shell /bin/tcsh user
    rm -f /usr/bin/python3
    install_module_python
}

configure_awkward_slurm() {
    grep -hv ^DefMemPerCPU= etc/slurm.conf etc/awkward/main.conf >/etc/slurm/slurm.conf
    install -m 644 etc/awkward/gres.conf /etc/slurm/
    # With no RealMemory, this would hold every step to Slurm's minimum of 30 MB.
    if [ "$HOSTNAME" = node07 ]; then sed -i /^ConstrainRAMSpace/d /etc/slurm/cgroup.conf; fi
}

# As many sites build it: the program finds libpython only through LD_LIBRARY_PATH.
# Its packages are those of /opt/sw/python.
install_module_python() {
    local prefix=/opt/module-python base=/opt/sw/python
    mkdir -p $prefix/{bin,lib}
    ln -sf $base/lib/libpython3.11.so.1.0 $prefix/lib/
    echo 'int Py_BytesMain(int, char **); int main(int n, char **v) { return Py_BytesMain(n, v); }' |
        gcc -x c - -x none $prefix/lib/libpython3.11.so.1.0 -o $prefix/bin/python
    printf '%s\n' "home = $base/bin" 'include-system-site-packages = true' >$prefix/pyvenv.cfg
}
