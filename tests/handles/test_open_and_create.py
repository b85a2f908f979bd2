"""The arguments of `create_array`, `open_array` and `open_group`."""

import inspect

import numcodecs
import numpy as np
import pytest
import zarr
import zarr.codecs

import codecjar as cj
from codecjar.handles.arguments import OpenGroupOptions

from helpers.support import field

pytestmark = pytest.mark.filterwarnings("ignore:Numcodecs codecs are not in the Zarr version 3")

NUMBERS = np.arange(240, dtype="i4").reshape(12, 20)
TEXT = np.array(["a", "ß", ""], "T")


def contents(store):
    return {key: value.to_bytes() for key, value in store.items()}


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("form", [list, iter, cj.Pipeline])
@pytest.mark.parametrize(
    ("data", "filters", "serializer", "compressors"),
    [
        (NUMBERS, [cj.Delta()], None, [cj.Shuffle(), cj.Zstd()]),
        (NUMBERS, [numcodecs.Delta("i4")], None, []),
        (NUMBERS, [], cj.PCodec(), [cj.CRC32()]),
        (NUMBERS, [], None, [{"id": "zlib", "level": 2}]),
        (NUMBERS, [], None, []),
        (TEXT, [], None, [cj.Zlib(), cj.CRC32()]),
        (TEXT, [], zarr.codecs.VLenUTF8Codec(), [cj.Zlib()]),
        (TEXT, [], None, []),
    ],
)
def test_the_codecs_argument_equals_separate_filters_serializer_and_compressors(
    data, filters, serializer, compressors, form, zarr_format
):
    whole, in_parts = {}, {}
    codecs = list(filters)
    if serializer:
        codecs.append(serializer)
    codecs.extend(compressors)
    cj.create_array(whole, data=data, zarr_format=zarr_format, codecs=form(codecs))
    parts = {"filters": filters or "auto", "serializer": serializer or "auto", "compressors": compressors}
    cj.create_array(in_parts, data=data, zarr_format=zarr_format, **parts)
    assert contents(whole) == contents(in_parts)
    np.testing.assert_array_equal(zarr.open_array(whole)[...], data)


def test_codecs_go_inside_shards_and_add_no_compressor():
    group = cj.open_group(store := {}, mode="w")
    group.create_array("a", data=NUMBERS, chunks=(3, 5), shards=(6, 20), codecs=cj.Delta())
    array = zarr.open_array(store, path="a")
    assert (len(array.filters), array.compressors, array.shards) == (1, (), (6, 20))
    np.testing.assert_array_equal(array[...], NUMBERS)


def test_format_2_takes_codecs_that_only_numcodecs_has():
    codecs = [numcodecs.Zlib(1), numcodecs.Base64()]
    cj.create_array(store := {}, data=NUMBERS, zarr_format=2, codecs=codecs)
    array = zarr.open_array(store)
    assert [*array.filters, *array.compressors] == codecs
    np.testing.assert_array_equal(array[...], NUMBERS)


def test_the_codecs_argument_accepts_a_suggestion():
    data = field((40, 50))
    best = cj.suggest(data, max_error=0.01, readers="zarr-python")[0]
    array = cj.create_array(store := {}, data=data, codecs=best)
    assert 0 < abs(zarr.open_array(store)[...] - data).max() <= 0.01
    assert len(store["c/0/0"]) == len(best.pipeline.encode(data, array))


@pytest.mark.parametrize("part", ["filters", "serializer", "compressors"])
@pytest.mark.parametrize("value", [None, cj.Zlib()])
def test_codecs_cannot_be_combined_with_filters_serializer_or_compressors(part, value):
    group = cj.open_group(store := {}, mode="w")
    for create in lambda **more: cj.create_array(store, **more), group.create_array:
        with pytest.raises(cj.ConfigError, match=f"takes the place of {part}"):
            create(name="a", data=NUMBERS, codecs=[], **{part: value})
    assert list(store) == ["zarr.json"]


@pytest.mark.parametrize("codecs", ["zstd", "auto", [cj.Zstd], [cj.Zstd(), cj.Delta()], 3])
def test_an_invalid_codecs_argument_is_refused(codecs):
    with pytest.raises(cj.ConfigError):
        cj.create_array(store := {}, data=NUMBERS, codecs=codecs)
    assert not store


def test_create_array_has_zarrs_arguments_and_defaults():
    parameters = inspect.signature(cj.create_array).parameters
    for name, zarr_parameter in inspect.signature(zarr.create_array).parameters.items():
        assert (parameters[name].kind, parameters[name].default) == (
            zarr_parameter.kind,
            zarr_parameter.default,
        )


@pytest.mark.parametrize("name", ["open_array", "open_group"])
def test_opening_declares_zarrs_arguments(name):
    parameters = {*inspect.signature(getattr(cj, name)).parameters, *OpenGroupOptions.__annotations__}
    assert set(inspect.signature(getattr(zarr, name)).parameters) - parameters <= {"kwargs"}
