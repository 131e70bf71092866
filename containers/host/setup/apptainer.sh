# Apptainer is in /opt/sw. It is reached through a wrapper, which a test can remove
# from one node, or through `module load apptainer`.

setup_apptainer() {
    chmod 666 /dev/fuse
    install etc/apptainer-wrapper /usr/local/bin/apptainer
    install -D -m 644 etc/apptainer-module /usr/share/modules/modulefiles/apptainer
}
