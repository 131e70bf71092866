"""A driver that can reach only the login host's ssh port, with a key and a one-time code."""

import contextlib
import re
import textwrap

import pytest
from docker_slurm import NODES, as_root, laptop_cut_off, processes_of_user
from laptop import SITE, SITE_PYTHON, CellError, Terminal
from support import cli, eventually, has_ended, live_jobs

OPEN = f"SlurmCluster(site={SITE!r}, python={SITE_PYTHON!r}, cores=1, memory='1GiB', {{}})"
LASTING = OPEN.format("name='era5', shutdown_on_close=False, n_workers=2")
FETCH = "__import__('urllib.request').request.urlopen({}).read().decode()"


@pytest.fixture
def terminal():
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Terminal()))
    eventually(lambda: not processes_of_user("laptop", "ada"), 40)


@contextlib.contextmanager
def ssh_config(*lines):
    file = "/Users/ada/.ssh/config"
    added = "".join(f"echo '{line}' >>{file}; " for line in lines)
    as_root("laptop", f"cp -p {file} /root/config; {added}")
    try:
        yield
    finally:
        as_root("laptop", f"cp -p /root/config {file}")


def drop_link():
    as_root("laptop", "kill $(pgrep --exact --uid ada ssh)")


def at_the_site(word):
    return [line for line in processes_of_user("login") if word in line]


def test_a_name_that_no_pool_has_is_not_taken_for_a_wrong_python(terminal):
    with pytest.raises(CellError, match="no pool named 'typo'"):
        terminal()(f"SlurmCluster.from_name('typo', site={SITE!r})")


def test_work_goes_on_without_the_link_and_the_driver_and_is_there_later(terminal, folder):
    first = terminal()
    first(f"cluster = {LASTING}")
    first(
        textwrap.dedent(f"""
        import dask, pathlib, time

        @dask.delayed
        def square(n):
            with open('{folder}/runs', 'a') as runs:
                print(n, file=runs)
            while not pathlib.Path('{folder}/go').exists():
                time.sleep(0.05)
            return n * n

        client = cluster.get_client()
        total = dask.delayed(sum)(list(map(square, range(20))))
        client.publish_dataset(total=client.compute(total))
        """)
    )
    eventually((folder / "runs").exists, 60)
    with laptop_cut_off():
        first.kill()
        (folder / "go").touch()
        eventually(lambda: len((folder / "runs").read_text().split()) == 20, 60)

    later = terminal()
    later(f"cluster = SlurmCluster.from_name('era5', site={SITE!r})")
    assert later("cluster.get_client().get_dataset('total').result()") == 2470
    assert sorted(map(int, (folder / "runs").read_text().split())) == list(range(20))
    assert later("cluster.dashboard_link").startswith("http://127.0.0.1:")
    assert later(f"'Dask' in {FETCH.format('cluster.dashboard_link')}")
    pool_page = FETCH.format("cluster.dashboard_link.replace('status', 'pool')")
    assert later(f"cluster.ledger.nodes[0].name in {pool_page}")
    assert (first.prompts, later.prompts) == (1, 1)

    # Ctrl-C does not reach ssh. A dropped link is opened again by the next use, at one prompt.
    with pytest.raises(CellError, match="KeyboardInterrupt"):
        later.press_ctrl_c_during("print('now'); __import__('time').sleep(60)")
    assert later("len(cluster.ledger.workers)") == 2
    assert later.prompts == 1
    drop_link()
    later("cluster.scale(3); cluster.wait_for_workers(3)")
    assert later("cluster.get_client().get_dataset('total').result()") == 2470
    eventually(lambda: later("len(cluster.scheduler_info['workers'])") == 3)
    assert later.prompts == 2
    later("cluster.shutdown()")
    assert cli("list") == []


def test_everything_is_the_sites_and_a_killed_driver_leaves_nothing(terminal, folder):
    (folder / "marker").write_text("at the site")
    cell = terminal()
    kind = f"WorkerKind(cores=1, memory='1GiB', python='~/{folder.name}/python')"
    (folder / "python").write_text(f'#!/bin/sh\nBY_WRAPPER=1 exec {SITE_PYTHON} "$@"\n')
    (folder / "python").chmod(0o755)
    arguments = f"kinds={{'own': {kind}}}, log_directory='~/{folder.name}/logs', lease_timeout=10"
    arguments += f", park_directory='/home/$LOGNAME/{folder.name}'"
    cell(f"cluster = {OPEN.format(arguments)}; client = cluster.get_client()")
    cell(f"cluster.add_kind('added', {kind}); cluster.adapt()")
    cell("client.restart()")  # which at the site would bring the driver's variables up to date
    look = "lambda: (sys.executable, os.getcwd(), dict(os.environ), sys.path)"
    for name in ("default", "own", "added"):
        python, directory, variables, path = cell(
            f"client.submit({look}, resources={{{name!r}: 1}}, pure=False).result()"
        )
        assert (python, directory, variables["HOME"]) == (SITE_PYTHON, "/home/user", "/home/user")
        assert ("BY_WRAPPER" in variables) == (name != "default")
        assert not re.search("ONLY_ON_THE_LAPTOP|/Users|/opt/laptop", f"{variables} {path}")
    assert list((folder / "logs").iterdir())
    assert eventually(lambda: cell("cluster.ledger.parked.folder")).startswith(f"{folder}/")
    assert (
        cell("len(client.submit(lambda b: b * 2, client.scatter(b'x' * 2**24)).result())") == 2**25
    )
    assert cell.prompts == 1

    [pool] = cli("list")
    with laptop_cut_off():  # so the site is told nothing
        cell.kill()
        eventually(
            lambda: (
                has_ended(pool["pid"])
                and not (live_jobs() or at_the_site("relay.py") or at_the_site(pool["job_name"]))
                and not any(map(processes_of_user, NODES))
            ),
            10,
            live_jobs,
        )
    assert cli("list") == []


def test_a_python_that_does_not_match_is_answered_with_the_command_that_makes_one(terminal):
    cell = terminal()
    with pytest.raises(CellError) as raised:
        cell(f"SlurmCluster(site={SITE!r}, cores=1, memory='1GiB')")
    distributed = cell("__import__('distributed').__version__")
    assert re.search(
        r"`python3` there has Python 3\.\d+, not 3\.11; no dask-slurmpool", str(raised.value)
    )
    assert re.search(
        rf"conda create .* python=3\.11 pip && .* pip install dask-slurmpool==.* "
        rf"distributed=={distributed}",
        str(raised.value),
    )
    with pytest.raises(CellError, match=r"`/no/python` there cannot be run"):
        cell(f"SlurmCluster(site={SITE!r}, python='/no/python', cores=1, memory='1GiB')")
    with pytest.raises(CellError, match=r"SettingsError: image='/home/user/mine.sif' does not"):
        cell(OPEN.format("image='~/mine.sif', commands={'python': '" + SITE_PYTHON + "'}"))
    assert cell.prompts == 3


@pytest.mark.long
def test_the_users_control_master_spares_the_prompts_and_lets_a_client_reconnect(terminal):
    with ssh_config("ControlMaster auto", "ControlPath ~/.ssh/master", "ControlPersist 60"):
        cell = terminal()
        cell(f"first = {LASTING}; first.close()")
        cell(f"cluster = {LASTING}; client = cluster.get_client()")
        cell("client.publish_dataset(answer=client.submit(abs, -42))")
        before = at_the_site("relay.py")
        as_root("login", "kill $(pgrep --uid user --full 'relay.py .* far')")
        eventually(lambda: at_the_site("relay.py") == before and cell("client.status") == "running")
        assert cell("client.get_dataset('answer').result()") == 42

        cell("import subprocess")
        command = f"[sys.executable, '-m', 'dask_slurmpool', *words, '--site={SITE}', '--json']"
        cell(f"run = lambda *words: json.loads(subprocess.check_output({command}))")
        assert [pool["state"] for pool in cell("run('list')")] == ["running"]
        cell("run('scale', 'era5', '1')")
        assert cell("run('status', 'era5')")["kinds"]["default"]["wanted"] == 1
        assert "holds node" in cell("run('logs', 'era5')")["server"]
        assert cell("run('stop', 'era5', '--delete')")["state"] == "ended"
        assert cell.prompts == 1
        cell("subprocess.run(['ssh', '-O', 'exit', 'hpc']).returncode")


@pytest.mark.long
def test_a_driver_that_is_stopped_keeps_its_pool_whose_server_is_in_a_job(terminal):
    cell = terminal()
    cell("cluster = " + OPEN.format("server='job', n_workers=1, lease_timeout=10"))
    cell("client = cluster.get_client(); data = client.submit(str.upper, 'kept'); data.result()")
    assert cell(f"'Dask' in {FETCH.format('cluster.dashboard_link')}")
    cell("__import__('ctypes').PyDLL(None).sleep(20)")  # which holds the GIL
    assert cell("data.result()") == "KEPT"
    cell.kill()
    eventually(lambda: not live_jobs(), 10, live_jobs)


@pytest.mark.long
def test_a_notebook_shows_the_prompt(terminal):
    cell = terminal()
    source = f"from dask_slurmpool import SlurmCluster\nprint({OPEN.format('')}.status)"
    shown = cell(
        textwrap.dedent(f"""
        import getpass
        from jupyter_client.manager import start_new_kernel

        manager, kernel = start_new_kernel()
        shown = []

        def answer(request):
            shown.append(request["content"]["password"] and request["content"]["prompt"][:-2])
            kernel.input(getpass.getpass("Password: "))

        kernel.execute_interactive(
            {source!r},
            allow_stdin=True,
            stdin_hook=answer,
            output_hook=lambda message: shown.append(message["content"].get("text")),
        )
        manager.shutdown_kernel()
        list(filter(None, shown))
        """)
    )
    assert shown[0] == "(user@login) Password"
    assert "Status.running" in "".join(shown[1:])
    assert cell.prompts == 1
