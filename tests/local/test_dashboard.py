import subprocess
import sys
import textwrap
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families
from support import eventually


def fetch(cluster, path):
    with urlopen(f"http://127.0.0.1:{cluster.scheduler.http_server.port}/{path}") as reply:
        return reply.read().decode()


def samples(cluster):
    families = text_string_to_metric_families(fetch(cluster, "metrics"))
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def test_the_pool_page_is_in_dasks_menu_under_any_prefix(make):
    options = {"dashboard_address": "127.0.0.1:0", "http_prefix": "/dask"}
    cluster, _ = make(site="local", n_workers=1, scheduler_options=options)
    cluster.wait_for_workers(1)
    assert cluster.dashboard_link.endswith(f":{cluster.scheduler.http_server.port}/dask/status")
    assert '<a href="pool">Pool</a>' in fetch(cluster, "dask/status")
    assert "<td>1 default</td>" in fetch(cluster, "dask/pool")
    eventually(lambda: "Core-hours" in fetch(cluster, "dask/pool"))


def test_each_cluster_adds_its_own_figures_to_dasks_metrics(make):
    used, _ = make(site="local", n_workers=1)
    empty, _ = make(site="local")
    used.wait_for_workers(1)
    eventually(lambda: samples(used)["dask_slurmpool_node_seconds_total",] > 0)
    for cluster, number in (used, 1), (empty, 0):
        found = samples(cluster)
        assert found["dask_slurmpool_nodes",] == number
        assert found["dask_slurmpool_workers", "default", "running"] == number
        assert found["dask_slurmpool_memory_bytes", "booked"] == number * 2**30
        assert found["dask_scheduler_workers", "idle"] == number


def test_without_the_optional_libraries_the_rest_works():
    script = """
        import sys
        from urllib.request import urlopen
        sys.modules.update(dict.fromkeys(["bokeh", "ipywidgets", "prometheus_client", "rich"]))
        from dask_slurmpool import SlurmCluster

        options = {"scheduler_options": {"dashboard_address": "127.0.0.1:0"}}
        with SlurmCluster(site="local", cores=1, memory="1GiB", **options) as cluster:
            cluster.scale(1)
            cluster.wait_for_workers(1)
            print(cluster._widget(), "1 default" in cluster._repr_html_())
            print(b"1 default" in urlopen(cluster.dashboard_link).read())
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True)
    assert output == "None True\nTrue\n"
