from playwright.sync_api import expect

from dask_slurmpool import SlurmCluster


def test_the_pool_page_is_reached_from_the_menu_and_follows_the_pool(page):
    name = "<img src=x>"
    kinds = {name: {"cores": 1, "memory": "1GiB"}}
    options = {"dashboard_address": "127.0.0.1:0"}
    with SlurmCluster(site="local", kinds=kinds, scheduler_options=options) as cluster:
        page.goto(cluster.dashboard_link)
        page.get_by_role("link", name="Pool", exact=True).click()
        expect(page.locator(".sp-figures")).to_contain_text("0 nodes")
        cluster.scale(1)
        expect(page.locator(".sp-figures")).to_contain_text("1 worker")
        expect(page.locator(".sp-nodes")).to_contain_text(f"1 {name}")
        expect(page.locator("#pool img")).to_have_count(0)
        expect(page.locator("#silent")).to_be_hidden()
    page.context.set_offline(True)
    expect(page.locator("#silent")).to_be_visible()
