"""A real JupyterLab with dask-labextension, under a prefix as JupyterHub would run it."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import nbformat
import psutil
import pytest
import yaml
from playwright.sync_api import expect
from support import eventually

from dask_slurmpool import connect

PREFIX = "/user/user/"
SMALL = {"cores": 1, "memory": "1GiB"}
ARGUMENTS = {"site": "local", "scheduler_options": {"dashboard_address": "127.0.0.1:0"}}


class Lab:
    def __init__(self, page, folder, url, token):
        self.page, self.folder, self.url, self._token = page, folder, url, token

    def api(self, method, path, body=None):
        headers = {"Authorization": f"token {self._token}"}
        reply = self.page.request.fetch(self.url + path, method=method, headers=headers, data=body)
        assert reply.ok, reply.text()
        return reply.json() if reply.body() else None

    def open(self, *cells, theme="Light"):
        wishes = {
            "themes": {"theme": f"JupyterLab {theme}"},
            "notification": {"fetchNews": "false"},
        }
        for name, wish in wishes.items():
            path = f"lab/api/settings/@jupyterlab/apputils-extension:{name}"
            self.api("PUT", path, {"raw": json.dumps(wish)})
        kernel = {"name": "python3", "display_name": "Python 3"}
        notebook = nbformat.v4.new_notebook(metadata={"kernelspec": kernel})
        notebook.cells = [nbformat.v4.new_code_cell(cell) for cell in cells]
        nbformat.write(notebook, self.folder / "pool.ipynb")
        self.page.goto(f"{self.url}lab/tree/pool.ipynb?token={self._token}")
        expect(self.page.get_by_text("Python 3 (ipykernel) | Idle")).to_be_visible()
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def run(self, cell):
        self.page.locator(".jp-Notebook .jp-InputPrompt").nth(cell).click()
        self.page.keyboard.press("Control+Enter")


@pytest.fixture
def lab(server, page, tmp_path):
    return Lab(page, tmp_path, *server)


@pytest.fixture
def server(tmp_path):
    factory = {"module": "dask_slurmpool", "class": "SlurmCluster", "kwargs": ARGUMENTS | SMALL}
    (tmp_path / "dask.yaml").write_text(yaml.safe_dump({"labextension": {"factory": factory}}))
    token, own = secrets.token_hex(), str(tmp_path / "jupyter")
    environment = os.environ | {
        **dict.fromkeys(["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"], own),
        "DASK_CONFIG": str(tmp_path / "dask.yaml"),
        "JUPYTERHUB_SERVICE_PREFIX": PREFIX,
        "JUPYTER_TOKEN": token,
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    server = psutil.Popen(
        [
            *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"),
            *("--port=0", f"--ServerApp.base_url={PREFIX}", "--LabApp.news_url=None"),
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--LabApp.extension_manager=readonly",
        ],
        cwd=tmp_path,
        env=environment,
        stdin=subprocess.DEVNULL,
    )

    def ports():
        return [c.laddr.port for c in server.net_connections() if c.status == psutil.CONN_LISTEN]

    try:
        port = eventually(ports, 60)[0]
        yield f"http://127.0.0.1:{port}{PREFIX}", token
    finally:
        server.terminate()
        server.wait(60)


@pytest.mark.parametrize("theme", ["Light", "Dark"])
def test_the_widgets_control_starts_workers(lab, page, theme):
    kinds = {"etl": SMALL, "train": SMALL}
    lab.open(
        "from dask_slurmpool import SlurmCluster\n"
        f"cluster = SlurmCluster(**{ARGUMENTS}, kinds={kinds})\ncluster",
        "cluster.scale(1, kind='etl')\ncluster.wait_for_workers(2)",
        theme=theme,
    )
    lab.run(0)
    train = page.locator(".widget-hbox", has_text="train")
    train.get_by_label("Workers").fill("1")
    train.get_by_role("button", name="Scale").click()
    expect(page.locator(".sp-figures")).to_contain_text("1 worker")
    expect(page.locator(".sp-nodes")).to_contain_text("1 train")

    lab.run(1)
    expect(page.get_by_text("2 of 2 workers running, 0 starting, 0 queued")).to_be_visible()
    expect(page.locator(".sp-nodes")).to_contain_text("1 etl, 1 train")

    with page.expect_popup() as opened:
        page.locator(".sp-head a").click()
    dashboard = opened.value
    dashboard.get_by_role("link", name="Pool", exact=True).click()
    expect(dashboard.locator(".sp-nodes")).to_contain_text("1 etl, 1 train")
    assert dashboard.url.startswith(f"{lab.url}proxy/")


@pytest.mark.parametrize("theme", ["Light", "Dark"])
def test_five_hundred_nodes_fit_on_a_screen(lab, page, theme):
    lab.open(
        "from made_up_pools import Entry, pool\n"
        "events = [Entry(0, 30, 'Lost $A and $B.'), Entry(0, 40, 'It failed.'), 'Done.']\n"
        "pool([(64, 0)] * 400 + [(32, 4)] * 60 + [(n, n % 3) for n in range(40)], events=events)",
        theme=theme,
    )
    lab.run(0)
    view = page.locator(".slurmpool")
    expect(view).to_contain_text("node[0001-0400] 400 nodes")
    expect(view).to_contain_text("$A and $B")
    assert view.bounding_box()["height"] < page.viewport_size["height"]
    assert view.evaluate("view => view.scrollWidth <= view.clientWidth")
    red = int(view.evaluate("view => getComputedStyle(view).color.match(/\\d+/)[0]"))
    assert (red > 128) == (theme == "Dark")


def test_dask_labextension_creates_scales_adapts_and_closes_a_cluster(lab, page):
    def cluster():
        (only,) = lab.api("GET", "dask/clusters")
        return only

    lab.open()
    page.locator('.lm-TabBar-tab[data-id="dask-dashboard-launcher"]').click()
    page.locator("#dask-dashboard-launcher").get_by_text("NEW", exact=True).click()
    listing = page.locator(".dask-ClusterListingItem")
    expect(listing).to_contain_text("SlurmCluster 1")
    path = f"dask/clusters/{cluster()['id']}"

    lab.api("PATCH", path, {"workers": 2})
    expect(listing).to_contain_text("Number of Workers: 2")
    with connect(cluster()["scheduler_address"]) as client:
        assert client.submit(sum, [1, 2]).result() == 3
    lab.api("PATCH", path, {"adapt": {"minimum": 1, "maximum": 2}})
    expect(listing).to_contain_text("Number of Workers: 1")
    assert cluster()["adapt"] == {"minimum": 1, "maximum": 2}

    listing.get_by_text("SHUTDOWN").click()
    expect(listing).to_have_count(0)
    assert lab.api("GET", "dask/clusters") == []
