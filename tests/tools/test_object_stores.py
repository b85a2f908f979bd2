"""The tools on S3: s3fs's directory cache, folder markers, and telling endpoints apart."""

import boto3
import numpy as np
import pytest
import zarr

import codecjar as cj

from helpers.stores import fsspec_store, obstore_store, s3_options, s3_server
from helpers.support import bytes_of

VALUES = np.arange(1.0, 401).reshape(20, 20)


@pytest.fixture
def upload(s3, tmp_path):
    """A function that writes to the bucket as another process would, without updating s3fs's cache."""
    credentials = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "us-east-1"}
    client = boto3.client("s3", endpoint_url=s3, **credentials)

    def put(items):
        for key, data in items.items():
            client.put_object(Bucket="bucket", Key=f"{tmp_path.name}/{key}", Body=data)

    yield put
    client.close()


LISTINGS = {
    "info": lambda url, options: cj.info(url, **options),
    "verify": lambda url, options: cj.verify(url, **options),
    "convert": lambda url, options: cj.convert(url, {}, **options),
    "members": lambda url, options: cj.open_group(url, **options).members(),
    "zarr's own": lambda url, options: [
        array.nbytes_stored() for array in zarr.open(url, **options).array_values()
    ],
}


@pytest.mark.parametrize("lister", LISTINGS)
def test_a_cached_listing_does_not_hide_objects_written_later(lister, s3, upload, tmp_path):
    root = zarr.create_group(whole := {})
    root.create_array("a", data=VALUES, chunks=(10, 10))
    root.create_array("b", data=VALUES)
    late = {key: data for key, data in bytes_of(whole).items() if key == "a/c/1/1" or key.startswith("b/")}
    url = f"s3://bucket/{tmp_path.name}"
    options = {"storage_options": s3_options(s3)}
    upload({key: data for key, data in bytes_of(whole).items() if key not in late})
    handle = cj.open_array(f"{url}/a", **options)
    LISTINGS[lister](url, options)
    upload(late)
    if lister != "zarr's own":
        np.testing.assert_array_equal(zarr.open_array(f"{url}/a", **options)[...], VALUES)
        handle[19, 19] = 400
    np.testing.assert_array_equal(cj.open_array(f"{url}/b", **options)[...], VALUES)
    np.testing.assert_array_equal(handle[...], VALUES)
    np.testing.assert_array_equal(zarr.open_array(obstore_store(s3, f"{tmp_path.name}/a"))[...], VALUES)


def test_a_partial_write_ignores_a_listing_that_zarr_cached(s3, upload, tmp_path):
    zarr.create_array(whole := {}, data=VALUES, chunks=(10, 10))
    upload({key: data for key, data in bytes_of(whole).items() if key != "c/1/1"})
    handle = cj.open_array(store := fsspec_store(s3, tmp_path.name))
    assert zarr.open_array(store).nchunks_initialized == 3
    upload(bytes_of(whole))
    handle[19, 19] = 400
    np.testing.assert_array_equal(zarr.open_array(obstore_store(s3, tmp_path.name))[...], VALUES)


@pytest.mark.parametrize("make_store", [fsspec_store, obstore_store])
def test_an_empty_folder_key_is_not_data(make_store, s3, upload, tmp_path):
    upload(dict.fromkeys(["", "a/", "a/c/", "old_$folder$"], b""))
    zarr.create_group(source := {}).create_array("a", data=VALUES)
    store = make_store(s3, tmp_path.name)
    cj.convert(source, store)
    np.testing.assert_array_equal(zarr.open_array(store, path="a")[...], VALUES)
    report = cj.verify(store)
    assert (report.ok, report.stray_keys, list(cj.info(store))) == (True, {}, ["a"])
    copied = cj.convert(store, {})
    assert (copied.copied_files, copied.skipped_files) == ((), {})


@pytest.mark.slow
def test_one_path_at_two_endpoints_is_no_overlap(s3, tmp_path):
    cj.create_array(source := fsspec_store(s3, tmp_path.name), data=VALUES)
    for same in (
        obstore_store(s3, tmp_path.name),
        fsspec_store(s3.replace("127.0.0.1", "localhost"), tmp_path.name),
    ):
        with pytest.raises(cj.ConfigError, match="overlaps"):
            cj.convert(source, same)
    with s3_server() as other:
        cj.convert(source, target := fsspec_store(other, tmp_path.name))
        np.testing.assert_array_equal(zarr.open_array(target)[...], VALUES)


@pytest.mark.slow
@pytest.mark.parametrize(("prefix", "name"), [("", "t[2]"), ("", "t*"), ("run[1]", "t")])
def test_a_path_is_not_taken_for_a_glob_pattern_when_chunks_are_deleted(engine, s3, tmp_path, prefix, name):
    store = fsspec_store(s3, f"{tmp_path.name}/{prefix}")
    for path in name, "t2":
        zarr.create_array(store, name=path, data=np.array([1, 2]), chunks=(1,))
    engine.open_array(store, path=name)[0] = 0  # A chunk that holds only the fill value is deleted.
    assert zarr.open_array(store, path=name)[:].tolist() == [0, 2]
    assert zarr.open_array(store, path="t2")[:].tolist() == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t[2]", "t*"])
def test_a_failed_write_tree_removes_only_its_own_arrays(s3, tmp_path, monkeypatch, name):
    group = zarr.open_group(fsspec_store(s3, tmp_path.name))
    group.create_array("t2", data=np.array([1, 2]))
    original_set = zarr.storage.FsspecStore.set

    async def set_or_fail(store, key, value):
        if key.startswith("last/c"):
            raise OSError("full")
        await original_set(store, key, value)

    monkeypatch.setattr(zarr.storage.FsspecStore, "set", set_or_fail)
    with pytest.raises(OSError, match="full"):
        cj.write_tree(group, {name: [3, 4], "last": [5]}, None)
    assert {path: array[:].tolist() for path, array in group.arrays()} == {"t2": [1, 2]}
