"""The files of parked results, and the rules for what goes into them."""

import math

import numpy as np
import pytest
from distributed.protocol import deserialize
from hypothesis import given
from hypothesis import strategies as st

from dask_slurmpool.model.parking import Disk
from dask_slurmpool.node import parking
from dask_slurmpool.planning.parking import admit, rank, room_on

GIB = 2**30
values = st.recursive(
    st.none() | st.integers() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner) | st.tuples(inner),
    max_leaves=10,
)


def loaded(path, spans):
    records = parking.read(path, spans)
    return ["damaged" if r is None else deserialize(*parking.decode(r)) for r in records]


@given(st.lists(values, min_size=1, max_size=4), st.integers(0), st.integers(1, 255))
def test_a_changed_byte_never_gives_a_wrong_value(tmp_path_factory, written, place, bits):
    path = tmp_path_factory.mktemp("parked") / "1"
    spans = parking.write(str(path), map(parking.encode, written), math.inf)
    assert loaded(path, spans) == written
    data = bytearray(path.read_bytes())
    data[place := place % len(data)] ^= bits
    path.write_bytes(data)
    hit = [place < len(parking.MAGIC) or 0 <= place - offset < size for offset, size, _ in spans]
    assert loaded(path, spans) == [
        "damaged" if its else v for v, its in zip(written, hit, strict=True)
    ]


def test_arrays_come_back_aligned_and_writable(tmp_path):
    arrays = [np.arange(7, dtype="u1"), np.arange(12.0).reshape(3, 4).T, np.empty((0, 3))]
    spans = parking.write(str(tmp_path / "1"), map(parking.encode, arrays), math.inf)
    for array, back in zip(arrays, loaded(tmp_path / "1", spans), strict=True):
        assert (back.tolist(), back.flags.aligned, back.flags.writeable) == (
            array.tolist(),
            True,
            True,
        )


def test_a_write_that_fails_leaves_no_file(tmp_path):
    def records():
        yield parking.encode(1)
        raise OSError("full")

    with pytest.raises(OSError, match="full"):
        parking.write(str(tmp_path / "1"), records(), math.inf)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("disk", "in_home", "room"),
    [
        ((1000, 500, 0), False, 490),
        ((50, 20, 0), False, 15),
        ((1000, 500, 2), True, 3),
        ((1000, 9, 0), False, 0),
        ((1000, 500, 7), True, 0),
    ],
)
def test_room_in_gibibytes(disk, in_home, room):
    assert room_on(Disk(*(n * GIB for n in disk)), in_home) == room * GIB


def test_room_is_kept_for_what_other_workers_have_of_greater_worth():
    scattered, dear, cheap = rank(None), rank(3600), rank(0.01)
    own = [("dear", dear, 30), ("large", cheap, 30), ("small", cheap, 10)]
    assert admit(own, 100, {scattered: 40, dear: 10, cheap: 999}) == (["dear", "small"], ["large"])
