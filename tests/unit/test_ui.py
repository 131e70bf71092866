import html
import logging
import math
import re
import subprocess
import sys

import dask.config
import pytest
from made_up_pools import pool

from dask_slurmpool.model.ledger import Node
from dask_slurmpool.model.snapshot import Entry
from dask_slurmpool.ui import links, progress, view
from dask_slurmpool.ui.ledger import LedgerView


def as_text(ledger):
    return " ".join(str(ledger).split())


def as_page(ledger):
    """The words that a browser would show."""
    shown = re.sub(r"<style>.*?</style>|<[^>]*>", " ", ledger._repr_html_(), flags=re.S)
    return " ".join(html.unescape(shown).split())


@pytest.mark.parametrize("shown", [as_text, as_page])
def test_text_and_html_tell_the_same_facts(shown):
    words = shown(pool([(16, 2)], events=["Job 7001 holds node0001."]))
    for fact in (
        "node0001 job 7001 1 h 30 min 16 etl, 2 train",
        "32 / 64",
        "96.0 / 256.0 GiB",
        "2 / 4",
        "job 9999 1 node for train 1 min Resources; expected at 14:30",
        "2.5 node-hours used",
        "75% of them booked",
        "train 8 cores, 32.00 GiB, 1 GPU 6 4 0 2 0",
        "Job 7001 holds node0001.",
    ):
        assert fact in words


def test_each_kind_takes_its_share_of_each_bar_in_its_own_colour():
    ledger = pool([(16, 2)])
    assert re.findall(r"\[(.*?)\]", str(ledger)) == ["##==....", "#==.....", "====...."]
    parts = re.findall(r'title="(\w+)" style="width:(.*?)%;background:(.*?)"', ledger._repr_html_())
    assert [(kind, float(width)) for kind, width, _ in parts] == [
        *(("etl", 25), ("train", 25)),
        *(("etl", 12.5), ("train", 25)),
        ("train", 50),
    ]
    assert len({colour for *_, colour in parts}) == len({(k, c) for k, _, c in parts}) == 2


def test_an_empty_pool_is_one_line():
    assert repr(LedgerView()) == (
        "Pool: 0 nodes, 0 workers, 0 pending jobs, 0.000 node-hours used, 0% of them booked"
    )


def test_many_nodes_that_are_booked_alike_share_a_row():
    rows = view.view(pool([(64, 0)] * 499 + [(3, 1)])).nodes
    assert [(row.names, row.jobs, row.workers) for row in rows] == [
        ("node[0001-0499]", "499 jobs", "31,936 etl"),
        ("node0500", "job 7500", "3 etl, 1 train"),
    ]


def test_a_thousand_unlike_nodes_fit_a_screen_and_are_all_counted():
    ledger = pool([(number % 32, number % 5) for number in range(1000)])
    rows = view.view(ledger).nodes
    assert (len(rows), sum(row.number for row in rows)) == (view.MOST_ROWS, 1000)
    assert len(ledger._repr_html_()) < 30_000


def test_drawing_never_goes_through_the_workers(monkeypatch):
    ledger = pool([(64, 0)] * 20)
    for node in ledger.nodes:
        node.precompute()
    monkeypatch.setattr(Node, "workers", property(lambda _: 1 / 0), raising=False)
    assert "1,280 etl" in as_text(ledger)
    assert "1,280 etl" in as_page(ledger)


def test_text_from_users_and_slurm_stays_text():
    text = '<b id="x">&lt;\'{{ 7 }}'
    ledger = pool([(1, 0)], first=text, reason=text, events=[text], failure=text)
    assert "<b id" not in ledger._repr_html_()
    assert as_page(ledger).count(text) == as_text(ledger).count(text) + 1 == 7  # one is a repr


def test_control_characters_are_spelt_out_for_terminals():
    shown = str(pool([], reason="a\x1b[2Jb", events=["c\x1b[31m\nd\re"]))
    assert r"a\x1b[2Jb" in shown
    assert shown.endswith("c\\x1b[31m\n" + " " * 17 + "d\\re")


def test_routine_events_do_not_push_an_error_out():
    events = [Entry(0, logging.ERROR, "broken"), *(f"routine {n}" for n in range(100))]
    texts = [event.text for event in view.view(pool([], events=events)).events]
    assert texts == ["broken", *(f"routine {n}" for n in range(94, 100))]


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (-3, "0 s"),
        (59.9, "59 s"),
        (3660, "1 h 01 min"),
        (180_000, "2 d 2 h"),
        (math.inf, "no limit"),
    ],
)
def test_durations_read_as_people_say_them(seconds, words):
    assert view.duration(seconds) == words


def test_progress_tells_only_of_the_kind_that_is_waited_for():
    ledger = pool([(16, 2)])
    assert progress.stage(ledger, 8, "train", 5) == (
        "2 of 8 train workers running, 0 starting, 4 queued (Resources), 5 s",
        0.25,
        0,
    )
    assert progress.stage(ledger, 32, "etl", 5).words == (
        "16 of 32 etl workers running, 0 starting, 0 queued, 5 s"
    )


class TestTheWayToTheDashboard:
    @pytest.fixture(autouse=True)
    def _on_a_login_node(self, monkeypatch):
        for name in ("JUPYTERHUB_SERVICE_PREFIX", "SLURM_SUBMIT_HOST", "SSH_CONNECTION"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("LOGNAME", "user")
        monkeypatch.setattr("socket.gethostname", lambda: "login2")

    def access(self, bound="127.0.0.1", at_desk=False):
        return links.access(bound, 8787, "192.0.2.5", "status", at_desk)

    def test_it_is_an_ssh_tunnel(self):
        link = "http://127.0.0.1:8787/status"
        assert self.access() == (link, "ssh -N -L 8787:127.0.0.1:8787 user@login2", link)

    def test_from_inside_a_job_the_tunnel_goes_through_the_login_node(self, monkeypatch):
        monkeypatch.setenv("SLURM_SUBMIT_HOST", "login1")
        assert self.access().tunnel == "ssh -N -L 8787:127.0.0.1:8787 -J user@login1 user@login2"

    def test_a_dashboard_that_is_open_to_all_has_its_own_link_too(self):
        access = self.access("0.0.0.0")
        assert access.link == "http://192.0.2.5:8787/status"
        assert access.tunnelled_link == "http://127.0.0.1:8787/status"

    def test_ones_own_computer_needs_no_tunnel(self):
        assert self.access(at_desk=True) == ("http://127.0.0.1:8787/status", "", "")

    def test_behind_jupyterhub_it_is_the_proxy(self, monkeypatch):
        monkeypatch.setenv("JUPYTERHUB_SERVICE_PREFIX", "/user/user/")
        assert self.access() == ("/user/user/proxy/8787/status", "", "")

    def test_a_link_in_dasks_configuration_wins(self, monkeypatch):
        monkeypatch.setenv("JUPYTERHUB_SERVICE_PREFIX", "/user/user/")
        with dask.config.set({"distributed.dashboard.link": "/rnode/{port}/status"}):
            assert self.access() == ("/rnode/8787/status", "", "")


def test_importing_the_package_imports_no_display_library_that_dask_does_not():
    code = (
        "import sys, dask_jobqueue; before = set(sys.modules); import dask_slurmpool.cli;"
        "print({'rich', 'ipywidgets', 'bokeh', 'prometheus_client'} & (set(sys.modules) - before))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
