"""Values as people type them."""

import math
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_slurmpool import SettingsError, WorkerKind
from dask_slurmpool.model.kinds import Bind
from dask_slurmpool.settings import values


def kind(**fields):
    return WorkerKind(**{"cores": 1, "memory": "1GiB", **fields})


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("16GB", 16 * 10**9),
        ("16 GiB", 16 * 2**30),
        ("16g", 16 * 10**9),
        (" 1.5GiB\n", 3 * 2**29),
        ("16\N{NO-BREAK SPACE}GB", 16 * 10**9),
        ("500MB", 500 * 10**6),
        (2**31, 2**31),
        (16e9, 16 * 10**9),
        ("16e9", 16 * 10**9),
        (np.int64(2**31), 2**31),
    ],
)
def test_memory_is_read_as_dask_reads_it(typed, size):
    assert kind(memory=typed).memory == size


@pytest.mark.parametrize("typed", [16, "16", 16.0])
def test_memory_without_a_unit_is_refused_as_so_many_bytes(typed):
    with pytest.raises(SettingsError, match="that is 16 bytes"):
        kind(memory=typed)


@pytest.mark.parametrize(
    "typed", ["GB", "", "lots", "1,5GB", "-4GB", "16 gigs", True, math.inf, []]
)
def test_what_is_no_size_is_refused_with_an_example(typed):
    with pytest.raises(SettingsError, match=r"memory=.*16GiB"):
        kind(memory=typed)


@pytest.mark.parametrize(
    ("typed", "mebibytes"), [("16G", 16384), ("120GB", 122880), (2000, 2000), ("1.5g", 1536)]
)
def test_job_mem_is_read_as_slurm_reads_it(typed, mebibytes):
    assert values.slurm_memory(typed) == mebibytes * 2**20


@pytest.mark.parametrize(
    ("typed", "sent", "minutes"),
    [
        ("30", "30", 30),
        (30, "30", 30),
        ("10:00", "10:00", 10),
        ("10:01", "10:01", 11),
        ("2:00:00", "2:00:00", 120),
        ("1-00", "1-00", 1440),
        ("1-02:30", "1-02:30", 1590),
        ("1-02:30:01", "1-02:30:01", 1591),
        ("2h", "2:00:00", 120),
        ("1.5 hours", "1:30:00", 90),
        ("90s", "0:02:00", 2),
        (timedelta(days=2, minutes=5), "48:05:00", 2885),
        ("UNLIMITED", "UNLIMITED", math.inf),
        ("0", "0", math.inf),
    ],
)
def test_slurms_forms_of_walltime_keep_slurms_meaning(typed, sent, minutes):
    assert values.walltime(typed) == sent
    assert values.minutes(sent) == minutes


@pytest.mark.parametrize("typed", ["", "soon", "1:2:3:4", "2h30", "1.5", "-5", timedelta(0), True])
def test_what_is_no_walltime_is_refused(typed):
    with pytest.raises(ValueError, match="give"):
        values.walltime(typed)


@pytest.mark.parametrize("typed", [4, 4.0, "4", " 4 ", np.int32(4)])
def test_a_count_may_be_anything_that_is_whole(typed):
    assert kind(cores=typed).cores == 4


@pytest.mark.parametrize("typed", [0, -1, 2.5, True, "four", None, math.nan, 10**400])
def test_other_counts_are_refused(typed):
    with pytest.raises(SettingsError, match=r"cores=.*whole number"):
        kind(cores=typed)


def test_paths_are_resolved_on_the_driver(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.chdir(tmp_path)
    assert kind(image="~/a.sif").image == "/home/me/a.sif"
    assert kind(image=Path("x/../a b.sif")).image == f"{tmp_path}/a b.sif"
    assert kind(image="oci-archive:a.tar").image == f"oci-archive:{tmp_path}/a.tar"
    assert kind(image="docker://python:3").image == "docker://python:3"
    assert kind(python="~/env/bin/python -u").python == ("/home/me/env/bin/python", "-u")
    assert kind(binds=["~/in:/in:ro", Path("c:d"), (Path("e,f"), "/e")]).binds == (
        Bind("/home/me/in", "/in", True),
        Bind(f"{tmp_path}/c:d", f"{tmp_path}/c:d", False),
        Bind(f"{tmp_path}/e,f", "/e", False),
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"image": "~no-such-user/a.sif"}, "no such user"),
        ({"image": ""}, "give a path"),
        ({"binds": ["/a:b"]}, "absolute"),
        ({"binds": ["/a:/b:readonly"]}, "source:target:ro"),
        ({"imports": ["numpy as np"]}, "not a module's name"),
        ({"python": "'unclosed"}, "quotation"),
        ({"env": {"A=B": "c"}}, "cannot be a variable's name"),
        ({"env": {"VERSION": 1.10}}, "VERSION as text"),
    ],
)
def test_a_field_that_cannot_be_meant_is_refused(fields, words):
    with pytest.raises(SettingsError, match=words):
        kind(**fields)


@given(st.text(st.characters(exclude_characters="\0")))
def test_a_variables_value_is_never_changed(text):
    assert kind(env={"A": text}).env == {"A": text}


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@given(st.sampled_from(sorted(WorkerKind.__dataclass_fields__)), anything)
def test_any_value_is_taken_or_refused_by_the_fields_name(field, value):
    try:
        kind(**{field: value})
    except SettingsError as error:
        assert str(error).startswith(field)
