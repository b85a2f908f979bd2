"""`ArraySpec`: an immutable, hashable description of an array's shape, dtype and fill value."""

import copy
import dataclasses
import json
import pickle

import numpy as np
import pytest
import zarr

import codecjar as cj

RECORD = np.dtype([("a", "f4"), ("b", "U3"), ("c", "i2", (2,)), ("t", "M8[s]")])
SPECS = [
    cj.ArraySpec((), "u1"),
    cj.ArraySpec((3, 0), ">f8", np.nan),
    cj.ArraySpec(3, "f4", 0.1),
    cj.ArraySpec(3, "f2", -np.inf),
    cj.ArraySpec(3, "c8", complex(np.nan, -0.0)),
    cj.ArraySpec(3, "M8[ns]", "NaT"),
    cj.ArraySpec(3, "m8[D]", 5),
    cj.ArraySpec(3, "S2", b"a"),
    cj.ArraySpec(3, "V2", b"ab"),
    cj.ArraySpec(3, "T", "it's"),
    cj.ArraySpec(3, object, b"x"),
    cj.ArraySpec(3, RECORD, (np.nan, "é", [1, 2], "2020-01-01")),
    cj.ArraySpec(3, np.dtype("u1,f8", align=True), (1, 2)),
]


@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_a_copied_or_serialised_spec_equals_the_original(spec):
    duplicates = [pickle.loads(pickle.dumps(spec, protocol)) for protocol in range(6)]
    duplicates += [
        copy.copy(spec),
        copy.deepcopy(spec),
        dataclasses.replace(spec),
        eval(repr(spec), vars(cj)),
    ]
    duplicates.append(cj.ArraySpec.from_dict(json.loads(json.dumps(spec.to_dict()))))
    for duplicate in duplicates:
        assert duplicate == spec
        assert hash(duplicate) == hash(spec)
    assert [other for other in SPECS if other == spec] == [spec]


def test_equivalent_arguments_give_equal_specs():
    assert cj.ArraySpec([np.int64(3)], np.float32, np.float64(1)) == cj.ArraySpec(3, "<f4", 1)
    assert cj.ArraySpec(3, "f4", 0.0) != cj.ArraySpec(3, "f4", -0.0)


def test_a_spec_is_immutable():
    fill = np.zeros((), RECORD)
    spec = cj.ArraySpec(3, RECORD, fill[()])
    fill["a"] = 1
    assert spec.fill_value["a"] == 0
    with pytest.raises(ValueError, match="read-only"):
        spec.fill_value["a"] = 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.shape = (4,)


def test_of_takes_the_fill_value_of_a_zarr_array_but_not_of_a_masked_array():
    assert cj.ArraySpec.of(zarr.create_array({}, shape=4, dtype="i2", fill_value=7)) == cj.ArraySpec(
        4, "i2", 7
    )
    assert cj.ArraySpec.of(np.ma.zeros(4)) == cj.ArraySpec(4, "f8")


@pytest.mark.parametrize(
    "arguments",
    [
        (-1, "f4"),
        (1.5, "f4"),
        (1, "nope"),
        (1, "i1", 300),
        (1, "i4", np.nan),
        (1, "i4", 1.5),
        (1, "U1", "ab"),
    ],
)
def test_invalid_arguments_are_refused(arguments):
    with pytest.raises(cj.ConfigError):
        cj.ArraySpec(*arguments)
