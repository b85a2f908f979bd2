"""Reading, writing and converting format 2 arrays with the nonstandard metadata of netCDF and GDAL."""

import json
import lzma
import pickle

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.storage import LocalStore, WrapperStore

import codecjar as cj

from helpers.support import CODECS, name_of, sample_for

DATA = np.arange(300, dtype="<i4")
SHUFFLED = numcodecs.Shuffle(4).encode(DATA).tobytes()
SETTING = "codecjar.shuffle_elementsize_zero"


def write(folder, chunk, compressor=None, filters=None, attributes=None, **extra):
    """Write a one-chunk array by hand. `extra` adds keys to its `.zarray`."""
    folder.mkdir(exist_ok=True)
    document = {"zarr_format": 2, "shape": [300], "chunks": [300], "dtype": "<i4", "fill_value": None}
    document |= {"order": "C", "compressor": compressor, "filters": filters, **extra}
    (folder / ".zarray").write_text(json.dumps(document))
    (folder / ".zattrs").write_text(json.dumps(attributes or {}))
    (folder / "0").write_bytes(chunk)
    return folder


@pytest.mark.parametrize(
    ("stored", "writer"),
    [
        ({"id": "zstd", "level": 13, "checksum": "NO"}, numcodecs.Zstd()),
        ({"id": "zstd", "level": "4", "checksum": "YES"}, numcodecs.Zstd(checksum=True)),
        ({"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": "BIT"}, numcodecs.Blosc(shuffle=2)),
        ({"id": "blosc", "cname": "lz4", "clevel": "5", "shuffle": "NONE"}, numcodecs.Blosc(shuffle=0)),
        ({"id": "zlib", "level": "4"}, numcodecs.Zlib()),
        ({"id": "bz2", "level": "9"}, numcodecs.BZ2()),
        ({"id": "lzma", "preset": 6, "delta": 1}, numcodecs.LZMA()),
    ],
    ids=str,
)
def test_arrays_with_nonstandard_codec_settings_are_read_written_and_converted(
    engine, stored, writer, tmp_path
):
    path = write(tmp_path / "a", writer.encode(DATA), stored)
    array = engine.open_array(path, mode="r+")
    np.testing.assert_array_equal(array[...], DATA)
    array[0] = 0
    np.testing.assert_array_equal(np.frombuffer(writer.decode((path / "0").read_bytes()), "i4"), DATA)
    cj.convert(path, tmp_path / "b", zarr_format=3)
    np.testing.assert_array_equal(cj.open_array(tmp_path / "b")[...], DATA)


def test_settings_stored_as_strings_are_parsed():
    assert cj.as_codec({"id": "zstd", "level": "4", "checksum": "YES"}) == cj.Zstd(4, True)
    assert cj.as_codec({"id": "blosc", "shuffle": "BIT"}) == cj.Blosc(shuffle=2)
    assert cj.as_codec({"id": "shuffle", "elementsize": "4"}) == cj.Shuffle(4)
    assert numcodecs.registry.codec_registry["lzma"] is numcodecs.LZMA


@pytest.mark.parametrize("codec", CODECS, ids=name_of)
@pytest.mark.parametrize("junk", ["junk", "7", None, -3, 1e99, 2.5, [1], float("nan")], ids=repr)
def test_a_setting_that_only_matters_for_encoding_never_stops_a_read(codec, junk):
    data = sample_for(codec)
    stored = codec.resolve(cj.ArraySpec.of(data)).to_dict()
    encoded = cj.Pipeline(codec).encode(data)
    config = stored.get("configuration", {})
    np.testing.assert_array_equal(cj.Pipeline(stored).decode(encoded, data), data)
    for name in {*codec._traits.encoding_only, "keepbits", "digits"}.intersection(config):
        odd = cj.Pipeline({**stored, "configuration": {**config, name: junk}})
        np.testing.assert_array_equal(odd.decode(encoded, data), data)


def test_a_setting_that_decoding_needs_is_never_guessed():
    for stored in {"id": "crc32", "location": "junk"}, {"id": "lzma", "format": lzma.FORMAT_RAW}:
        with pytest.raises(cj.ConfigError):
            cj.as_codec(stored)


@pytest.mark.parametrize("size", [0, "0"])
@pytest.mark.parametrize(
    "wrap", [LocalStore, lambda path: WrapperStore(LocalStore(path))], ids=["local", "other"]
)
@pytest.mark.parametrize(
    "netcdf_metadata",
    [{"attributes": {"_nczarr_array": {}}}, {"_nczarr_array": {}}, {"_NCZARR_ARRAY": {}}],
    ids=str,
)
def test_elementsize_zero_means_the_item_size_in_an_array_from_netcdf(
    engine, size, wrap, netcdf_metadata, tmp_path
):
    """To numcodecs, the same setting means no shuffle at all."""
    path = write(
        tmp_path / "a", SHUFFLED, filters=[{"id": "shuffle", "elementsize": size}], **netcdf_metadata
    )
    array = engine.open_array(wrap(path), mode="r+")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(array))[...], DATA)
    array[1] = 1
    assert (path / "0").read_bytes() == SHUFFLED
    for number, changes in enumerate([{}, {"zarr_format": 3}, {"chunks": 7}]):
        cj.convert(wrap(path), tmp_path / str(number), **changes)
        with zarr.config.set({"codec_pipeline.path": "zarr.core.codec_pipeline.BatchedCodecPipeline"}):
            np.testing.assert_array_equal(zarr.open_array(tmp_path / str(number))[...], DATA)


@pytest.mark.parametrize(
    "change", [lambda a: a.attrs.update(units="K"), lambda a: a.append(DATA), lambda a: a.resize(301)]
)
def test_netcdfs_shuffle_is_still_read_correctly_after_the_metadata_is_rewritten(change, tmp_path):
    write(tmp_path, SHUFFLED, filters=[{"id": "shuffle", "elementsize": 0}], _nczarr_array={})
    change(cj.open_array(tmp_path, mode="r+"))
    np.testing.assert_array_equal(cj.open_array(tmp_path)[:300], DATA)


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_reads_a_store_written_by_the_netcdf_library(engine, tmp_path):
    netcdf = pytest.importorskip("netCDF4")
    with netcdf.Dataset(f"{(tmp_path / 'a').as_uri()}#mode=nczarr,file", "w") as dataset:
        dataset.createDimension("x", DATA.size)
        for dtype in "i2", "f8":
            dataset.createVariable(dtype, dtype, ("x",), zlib=True, shuffle=True, fletcher32=True)[:] = DATA
    group = engine.open_group(tmp_path / "a", mode="r")
    for name in "i2", "f8":
        np.testing.assert_array_equal(group[name][...], DATA)


def test_elementsize_zero_without_netcdf_metadata_warns_unless_configured(engine, tmp_path):
    write(tmp_path, SHUFFLED, filters=[{"id": "shuffle", "elementsize": 0}])
    as_numcodecs = np.frombuffer(SHUFFLED, "i4")
    with pytest.warns(UserWarning, match=f"elementsize 0.*netCDF.*{SETTING}"):
        np.testing.assert_array_equal(engine.open_array(tmp_path)[...], as_numcodecs)
    for choice, expected in ("itemsize", DATA), ("none", as_numcodecs):
        with zarr.config.set({SETTING: choice}):
            message = pickle.dumps(engine.open_array(tmp_path))
        np.testing.assert_array_equal(pickle.loads(message)[...], expected)
    with zarr.config.set({SETTING: "yes"}), pytest.raises(cj.ConfigError, match="'itemsize' or 'none'"):
        engine.open_array(tmp_path)[...]
