"""The figures in the docs are those of the runs that were kept."""

import pytest

from benchmarks import publish, report


@pytest.mark.parametrize("name", publish.PAGES)
def test_each_page_shows_the_published_runs(name):
    text = (publish.ROOT / name).read_text()
    assert "<!-- end -->" in text
    assert publish.page(name, publish.published()) == text, "run `make publish-bench`"


@pytest.mark.parametrize(
    ("figure", "ours", "theirs", "shown"),
    [
        ("start.start", [1, 2, 9], [30], "| 2 s | 30 s | 15x faster |"),
        ("start.start", [3], [2], "| **1.5x slower** |"),
        ("start.memory", [20], [20.5], "| level |"),
        ("transfer.between", [1000], [2000], "| **2.0x slower** |"),
    ],
)
def test_a_lost_row_is_shown_as_lost(figure, ours, theirs, shown):
    name, key = figure.split(".")
    pool, peer, *_ = report.ROWS[name].contenders
    values = [(pool, value) for value in ours] + [(peer, value) for value in theirs]
    runs = [{"contender": who, "values": {key: value}} for who, value in values]
    assert report.comparison({name: {"runs": runs}}, [figure]).endswith(shown)
