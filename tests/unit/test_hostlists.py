import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_slurmpool.model.hostlists import expand, fold
from dask_slurmpool.settings import values


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ""),
        ("z1,a[2,1] b", "z1 a2 a1 b"),
        ("n[008-010,15]", "n008 n009 n010 n15"),
        ("n[9-11]", "n9 n10 n11"),
        ("r[1-3]n1", "r1n1 r2n1 r3n1"),
        ("r[0-1]b[1,3]-ib", "r0b1-ib r0b3-ib r1b1-ib r1b3-ib"),
        ("10.0.0.[1-2],[5-6]", "10.0.0.1 10.0.0.2 5 6"),
        ("a1,a1", "a1 a1"),
    ],
)
def test_names_come_in_the_order_written(text, names):
    assert expand(text) == names.split()


def test_a_range_may_outgrow_its_padding():
    names = expand("x[01-100]")
    assert names == [f"x{number:02}" for number in range(1, 101)]
    assert values.hosts("x[01-100]") == set(names)
    assert fold(names) == "x[01-100]"


@pytest.mark.parametrize(
    "text",
    ["n[1", "n1]", "n[[1]]", "n[]", "n[a-b]", "n[3-1]", "n[1-]", "n[1-9999999999]", "[1-999]" * 3],
)
def test_what_is_no_host_list_is_refused(text):
    with pytest.raises(ValueError, match="give a list of hosts"):
        values.hosts(text)


@pytest.mark.parametrize(
    ("names", "text"),
    [
        ("", ""),
        ("n07 n02 n01 n03 n01", "n[01-03,07]"),
        ("n n9 n10 login", "login,n,n[9-10]"),
        ("n1 n02", "n[1,02]"),
        ("r1n1 r2n1 r3n1", "r1n1,r2n1,r3n1"),
        ("r1n1 r1n2 r2n1 r2n2", "r1n[1-2],r2n[1-2]"),
        ("a1-ib a2-ib", "a1-ib,a2-ib"),
    ],
)
def test_only_the_last_number_is_folded(names, text):
    assert fold(names.split()) == text


@given(st.sets(st.text("an-0019", min_size=1, max_size=4), max_size=40))
def test_a_folded_list_has_the_same_names_and_no_text_after_a_bracket(names):
    text = fold(names)
    assert sorted(expand(text)) == sorted(names)
    assert not re.search(r"\][^,]", text)
