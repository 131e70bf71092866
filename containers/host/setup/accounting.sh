# slurmdbd and its database, with the accounts and limits that Slurm enforces.

start_accounting() {
    local data=/var/spool/mysql
    local options=(--no-defaults --user=mysql "--datadir=$data" --innodb-log-file-size=16M
        --innodb-flush-log-at-trx-commit=0)
    install -d -o mysql -g mysql /run/mysqld "$data"
    mariadb-install-db "${options[@]}" --skip-test-db >/var/log/mariadb.log
    mariadbd "${options[@]}" --skip-networking --socket=/run/mysqld/mysqld.sock >>/var/log/mariadb.log 2>&1 &
    until mariadb -e 'SELECT 1' >/dev/null 2>&1; do sleep 0.1; done
    mariadb -e 'CREATE USER slurm@localhost IDENTIFIED VIA unix_socket; GRANT ALL ON *.* TO slurm@localhost'
    # slurmdbd can make this itself, but some client libraries fail on the connection it then reuses.
    mariadb -e 'CREATE DATABASE slurm_acct_db'

    rig-start slurmdbd
    until sacctmgr list cluster >/dev/null 2>&1; do sleep 0.2; done
    add_accounts >/dev/null
    touch "$shared/accounts-complete"
}

add_accounts() {
    sacctmgr -i add cluster main
    sacctmgr -i add cluster annex
    sacctmgr -i add qos low
    sacctmgr -i add account proj QOS=normal,low DefaultQOS=normal
    sacctmgr -i add account limited QOS=normal,low DefaultQOS=normal MaxSubmitJobs=1
    sacctmgr -i add user user,other Account=proj,limited DefaultAccount=proj
}
