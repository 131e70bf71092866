"""ssh as OpenSSH would do it, and the site that is reached by it."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from docker_slurm import as_root, host_key_changed, run_on
from support import IMAGES, eventually, live_jobs, sh, told

from dask_slurmpool import SettingsError, WorkerKind
from dask_slurmpool.shell.base import ShellError, run
from dask_slurmpool.shell.ssh import SshShell

NO_KNOWN_HOSTS = "GlobalKnownHostsFile /dev/null\n"


@pytest.fixture
def home(folder, monkeypatch):
    """A ~/.ssh of the test's own, with the user's key."""
    (ssh := folder / ".ssh").mkdir()
    (ssh / "id_ed25519").write_bytes((Path.home() / ".ssh/id_ed25519").read_bytes())
    monkeypatch.setenv("HOME", str(folder))
    return ssh


async def hostname(*names):
    shell = SshShell(names)
    try:
        return (await run(shell, ["hostname"])).stdout.strip()
    finally:
        await shell.close()


def connections(host, source="login"):
    peer = socket.gethostbyname(source)
    return as_root(host, f"ss -Htn state established 'sport = :22 and dst {peer}'").splitlines()


async def test_the_systems_known_hosts_are_trusted(home):
    assert await hostname("hub") == "hub"


async def test_the_users_known_hosts_are_trusted_hashed_or_not_among_other_lines(home):
    (home / "config").write_text(NO_KNOWN_HOSTS)
    entry = sh("ssh-keyscan", "-H", "-t", "ed25519", "hub")
    (home / "known_hosts").write_text(f"cut-short\nold ssh-dss AAAA\n# note\n{entry}\n")
    assert await hostname("hub") == "hub"


async def test_the_users_and_the_systems_settings_both_apply(home):
    (home / "config").write_text("Host mine\n  HostName hub\n  ControlMaster auto\n")
    file = "/etc/ssh/ssh_config.d/test.conf"
    as_root("login", f"printf 'Host theirs\\n HostName hub\\n' >{file}")
    try:
        assert [await hostname("mine"), await hostname("theirs")] == ["hub", "hub"]
    finally:
        as_root("login", f"rm {file}")


async def test_a_jump_host_is_used_and_checked_against_the_systems_known_hosts(home):
    (home / "config").write_text("Host far\n  HostName hub\n  ProxyJump login\n")
    assert await hostname("far") == "hub"


async def test_a_loop_of_jump_hosts_is_named(home):
    (home / "config").write_text("ProxyJump login\n")
    with pytest.raises(ShellError, match="form a loop"):
        await hostname("hub")


async def test_keys_that_are_missing_or_locked_are_passed_over(home):
    sh("ssh-keygen", "-q", "-t", "ed25519", "-N", "passphrase", "-f", home / "locked")
    names = "missing", "locked", "id_ed25519"
    (home / "config").write_text("".join(f"IdentityFile ~/.ssh/{name}\n" for name in names))
    assert await hostname("hub") == "hub"


@pytest.fixture
def agent(home, tmp_path, monkeypatch):
    """Moves the user's key into an agent, and leaves its public half as `mine.pub`."""
    (key := home / "id_ed25519").chmod(0o600)
    (home / "mine.pub").write_text(sh("ssh-keygen", "-y", "-f", key))
    path = tmp_path / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL) as process:
        try:
            eventually(path.exists)
            monkeypatch.setenv("SSH_AUTH_SOCK", os.fspath(path))
            monkeypatch.setenv("MY_AGENT", os.fspath(path))
            sh("ssh-add", key)
            key.unlink()
            yield
        finally:
            process.terminate()


async def works_as_ssh_does(home, settings, host="hub"):
    (file := home / "config").write_text(settings.replace("~/.ssh", os.fspath(home)) + "\n")
    reply = subprocess.run(
        ["ssh", "-F", file, "-o", "BatchMode=yes", host, "hostname"], capture_output=True, text=True
    )
    if "Unsupported Match attribute" in reply.stderr:
        pytest.skip("This OpenSSH is too old for these settings.")
    assert (reply.stdout.strip(), await hostname(host)) == ("hub", "hub")


@pytest.mark.parametrize(
    "settings",
    [
        "IdentityFile ~/.ssh/mine.pub",
        "IdentityFile ~/.ssh/mine.pub\nIdentitiesOnly yes\nIdentityAgent $MY_AGENT",
        "IdentityFile ~/.ssh/gone\nIdentityFile ~/.ssh/mine\nIdentitiesOnly yes",
        "PKCS11Provider /usr/lib/no-such-pkcs11.so",
    ],
)
async def test_the_agents_key_is_used(home, agent, settings):
    (home / "id_rsa").write_text("damaged")
    await works_as_ssh_does(home, settings)


@pytest.mark.parametrize(
    "settings",
    [
        "CertificateFile ~/.ssh/gone-cert.pub\nCertificateFile ~/.ssh/config",
        "IdentityFile ~/.ssh/config\nIdentityFile ~/.ssh/id_ed25519",
        "Match version OpenSSH_*\n  HostKeyAlias hub",
        "Match sessiontype exec\n  Compression yes",
        "Match !localnetwork 192.0.2.0/24\n  IdentityFile ~/.ssh/id_ed25519",
    ],
)
async def test_settings_that_ssh_takes_do_not_stop_the_login(home, settings):
    (home / "id_ed25519").chmod(0o600)
    await works_as_ssh_does(home, settings)


@pytest.mark.parametrize("condition", ["version OpenSSH_*", "final"])
async def test_settings_under_a_condition_that_needs_ssh_itself_apply(home, condition):
    (home / "id_ed25519").rename(key := home / "a key")
    key.chmod(0o600)
    block = "  HostName hub\n  ProxyJump login\n"
    keys = f'Match {condition}\n  IdentityFile "~/.ssh/a key"\n'
    await works_as_ssh_does(home, f"Match originalhost far\n{block}{keys}", "far")


@pytest.mark.parametrize(
    "command",
    [
        '/bin/grep "^%H " /etc/ssh/ssh_known_hosts',
        """/bin/sh -c 'grep -F "$0 $1 $2" /etc/ssh/ssh_known_hosts || true' %H %t %K""",
    ],
)
async def test_a_known_hosts_command_is_trusted_and_a_changed_key_is_not(home, command):
    await works_as_ssh_does(home, f"{NO_KNOWN_HOSTS}KnownHostsCommand {command}")
    with host_key_changed("hub"), pytest.raises(ShellError, match="was refused: its host key"):
        await hostname("hub")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("KnownHostsCommand /bin/false", "KnownHostsCommand failed"),
        ("Match nonsense x", "Unsupported Match attribute nonsense"),
    ],
)
async def test_settings_that_stop_ssh_too_are_named(home, settings, words):
    (home / "config").write_text(settings + "\n")
    with pytest.raises(ShellError, match=words):
        await hostname("hub")


async def test_a_refused_login_names_the_extra_for_kerberos_and_the_way_to_use_a_token(home):
    (home / "config").write_text("IdentityFile none\nPKCS11Provider /lib/token.so\n")
    with pytest.raises(ShellError, match=r"ssh-add -s /lib/token.so.*dask-slurmpool\[kerberos\]"):
        await hostname("hub")


async def test_an_unknown_key_is_refused_since_ssh_would_ask(home):
    (home / "config").write_text(NO_KNOWN_HOSTS)
    with pytest.raises(ShellError, match="not in the known hosts"):
        await hostname("hub")


@pytest.mark.parametrize("policy", ["no", "accept-new"])
async def test_an_unknown_key_is_accepted_where_the_users_settings_say_so(home, policy):
    (home / "config").write_text(f"{NO_KNOWN_HOSTS}StrictHostKeyChecking={policy}\n")
    assert await hostname("hub") == "hub"


@pytest.mark.parametrize("policy", ["ask", "no"])
async def test_a_changed_key_is_always_refused(home, policy):
    (home / "config").write_text(f"StrictHostKeyChecking {policy}\n")
    with host_key_changed("hub"), pytest.raises(ShellError, match="has changed"):
        await hostname("hub")


async def test_a_name_that_does_not_resolve_gives_way_to_the_nodes_address(home, monkeypatch):
    resolve = socket.getaddrinfo

    def without_label(host, *arguments, **options):
        if host == "label":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", without_label)
    assert await hostname("label", "hub") == "hub"


async def test_more_sessions_than_sshd_allows_on_a_connection_all_run_on_few(home):
    shell = SshShell(["hub"])
    try:
        processes = await asyncio.gather(*(shell.start(["cat"]) for _ in range(35)))
        assert len(connections("hub")) == 4
        for number, process in enumerate(processes):
            process.write(b"%d" % number)
            process.end_input()
        assert [int(await process.stdout.read()) for process in processes] == list(range(35))
    finally:
        await shell.close()


def test_more_workers_than_sshd_allows_sessions_start_at_once_over_one_connection(make):
    kinds = {name: WorkerKind(cores=1, memory="500MB", env={"K": name}) for name in "ab"}
    cluster, _ = make(
        kinds=kinds, launcher="ssh", exclusive=True, job_extra_directives=["-w node01"]
    )
    cluster.scale(8, kind="a")
    cluster.scale(8, kind="b")
    cluster.wait_for_workers(16, timeout=120)
    assert len(connections("node01")) == 1
    numbers = sorted(int(worker.name.rpartition("-")[2]) for worker in cluster.ledger.workers)
    assert numbers[-1] - numbers[0] == 15  # none had to be started again


def test_a_node_that_would_prompt_is_reached_by_srun(make, home):
    (home / "config").write_text(NO_KNOWN_HOSTS)
    cluster, _ = make(exclusive=True)
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=60)
    assert told(cluster, "so ssh would ask")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"site": "ssh://hub"}, "has no squeue"),
        ({"site": "ssh://user@login:2299"}, "ssh to login failed"),
    ],
)
def test_a_host_that_cannot_serve_is_refused_when_the_cluster_is_made(make, arguments, words):
    with pytest.raises(SettingsError, match=words):
        make(**arguments)


@contextlib.contextmanager
def notebook_on_hub(**arguments):
    """A function that evaluates a line in a driver on the hub, which has no Slurm."""
    source = f"""
        import socket, sys
        from dask_slurmpool import SlurmCluster
        cluster = SlurmCluster(site="ssh://user@login", memory="1GiB", **{arguments!r})
        client = cluster.get_client()
        for line in sys.stdin:
            print(eval(line))
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with run_on("hub", [sys.executable, "-uc", textwrap.dedent(source)], **pipes) as driver:

        def cell(line):
            driver.stdin.write(line + "\n")
            answer = driver.stdout.readline()
            assert answer, "the driver has exited"
            return answer.strip()

        cell.driver = driver
        yield cell


@pytest.mark.parametrize("launcher", ["ssh", "srun"])
def test_a_hub_works_over_one_connection_reconnects_and_leaks_nothing(launcher):
    image = f"{IMAGES}/worker.sif"
    with notebook_on_hub(cores=16, processes=1, image=image, launcher=launcher) as cell:
        cell("cluster.scale(1), cluster.wait_for_workers(1, timeout=90)")
        [job] = live_jobs()
        assert cell("client.submit(socket.gethostname).result()") == job.nodes
        [connection] = connections("login", "hub")
        assert not connections(job.nodes, "hub")

        port = connection.split()[-1].rpartition(":")[2]
        owners = f"ss -Htnp 'sport = :22 and dport = :{port}' | grep -oP 'pid=\\K\\d+'"
        as_root("login", f"kill $({owners})")
        eventually(lambda: connection not in connections("login", "hub"))
        cell("cluster.scale(2), cluster.wait_for_workers(2, timeout=90)")
        assert cell("client.submit(sum, [1, 2]).result(60)") == "3"
        assert job in live_jobs()
        assert len(connections("login", "hub")) == 1
        cell.driver.kill()
    eventually(lambda: not live_jobs(), what=live_jobs)
