"""`convert` with Icechunk, OME-Zarr, non-zarr files in a store, and third-party codecs."""

import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import icechunk
import numpy as np
import ome_zarr_models
import pytest
import xarray as xr
import zarr

import codecjar as cj

from helpers.climate_dataset import written
from helpers.peers import HAS_IMAGECODECS_ZARR
from helpers.support import contents, field, needs_posix, run_python

IMAGE = ((field((2, 64, 48)) - 270) * 12).astype("u1")


@pytest.fixture
def repository(tmp_path):
    icechunk.set_logs_filter("error")
    return icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path / "repository")))


@pytest.mark.slow
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_icechunk_is_a_target_and_a_source(zarr_format, repository, tmp_path):
    def fail(path, done, total):
        if path == "t2m":
            raise KeyboardInterrupt

    old = written(tmp_path / "old", zarr_format)
    session = repository.writable_session("main")
    (old / "README").write_text("notes")
    options = {"chunks": {"time": -1, "lat": 10}, "max_memory": "200kB"}
    with pytest.raises(KeyboardInterrupt):
        cj.convert(old, session.store, progress=fail, **options)
    with ThreadPoolExecutor(2) as threads:
        report = cj.convert(old, session.store, executor=threads, **options)
    assert (list(report.skipped_files), report.resumed > 0) == (["README"], True)
    session.commit("converted")
    (old / "README").unlink()
    store = repository.readonly_session("main").store
    xr.testing.assert_identical(
        *(xr.open_zarr(each, consolidated=False, chunks=None) for each in (store, old))
    )
    assert cj.compare(old, store).ok
    assert cj.verify(store).ok
    assert cj.info(store)["t2m"].stored_bytes == report.changes["t2m"].bytes_after
    assert cj.convert(store, {}).ok


def test_unsupported_icechunk_options_are_refused_before_writing(repository, tmp_path):
    session = repository.writable_session("main")
    with ProcessPoolExecutor(1) as pool:
        for options, message in (
            ({"executor": pool}, "workers cannot write"),
            ({"zarr_format": 2}, "format 3"),
        ):
            with pytest.raises(cj.ConfigError, match=message):
                cj.convert(IMAGE, session.store, **options)
    assert not session.has_uncommitted_changes
    with pytest.raises(cj.ConfigError, match="read-only"):
        cj.convert(IMAGE, repository.readonly_session("main").store)


def test_icechunk_takes_new_paths_and_keeps_what_it_has(repository):
    session = repository.writable_session("main")
    zarr.create_group(session.store)
    first, second = (cj.create_array({}, data=IMAGE + n, chunk_key_encoding={"name": "v2"}) for n in (0, 1))
    target = zarr.storage.StorePath(session.store, "new")
    with pytest.raises(cj.DataLossError):
        cj.convert(first, target, codecs=cj.AsType("i1"))
    infinite = cj.create_array({}, data=IMAGE, attributes={"most": np.inf})
    with pytest.warns(UserWarning, match="Infinity"):
        cj.convert(infinite, zarr.storage.StorePath(session.store, "infinite"))
    assert zarr.open_array(session.store, path="infinite").attrs["most"] == "Infinity"
    cj.convert(first, target)
    with pytest.raises(cj.ConfigError, match="other data"):
        cj.convert(second, target)
    assert cj.compare(first, target).ok


@needs_posix
def test_non_zarr_files_are_copied_or_reported_as_skipped(tmp_path):
    old = tmp_path / "old"
    zarr.create_group(old).create_array("deep/a", data=IMAGE, chunks=(1, 64, 48))
    kept = {
        "OME/METADATA.ome.xml": b"<OME/>",
        "deep/a/notes.txt": b"",
        "v/1.2": b"x",
        ".DS_Store": os.urandom(300_000),
    }
    for name, data in (kept | {"deep/a/c/9/0/0": b"old", "deep/a/c/0/0/0.1.partial": b""}).items():
        (old / name).parent.mkdir(parents=True, exist_ok=True)
        (old / name).write_bytes(data)
    os.mkfifo(old / "pipe")
    (old / "link").symlink_to(old / "gone")
    with pytest.warns(UserWarning, match="v seems to hold chunks"):
        report = cj.convert(old, tmp_path / "new", zarr_format=2, max_memory="200kB")
    assert report.copied_files == tuple(sorted(kept))
    assert list(report.skipped_files) == ["deep/a/c/0/0/0.1.partial", "deep/a/c/9/0/0", "link", "pipe"]
    assert kept.items() <= contents(tmp_path / "new").items()
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "new/deep/a")[...], IMAGE)
    assert cj.compare(old, tmp_path / "new").ok


def add_image(group, data, **attributes):
    """Make `group` an OME-Zarr 0.4 image with two resolution levels."""
    axes = [
        {"name": "c", "type": "channel"},
        *({"name": name, "type": "space", "unit": "micrometer"} for name in "yx"),
    ]
    levels = [
        {"path": str(n), "coordinateTransformations": [{"type": "scale", "scale": [1, 2**n, 2**n]}]}
        for n in range(2)
    ]
    group.attrs.update(
        {"multiscales": [{"version": "0.4", "name": "cells", "axes": axes, "datasets": levels}], **attributes}
    )
    for n in range(2):
        group.create_array(
            str(n),
            data=data[:, :: 2**n, :: 2**n],
            chunks=(1, 32, 32),
            chunk_key_encoding={"name": "v2", "separator": "/"},
        )


@pytest.mark.parametrize("kind", ["image", "plate"])
@pytest.mark.filterwarnings("ignore")
def test_ome_zarr_stays_valid_both_ways(kind, tmp_path):
    image = root = zarr.create_group(tmp_path / "old", zarr_format=2)
    if kind == "plate":
        wells = [{"path": "A/1", "rowIndex": 0, "columnIndex": 0}]
        root.attrs["plate"] = {
            "version": "0.4",
            "rows": [{"name": "A"}],
            "columns": [{"name": "1"}],
            "wells": wells,
        }
        image = root.create_group(
            "A/1", attributes={"well": {"version": "0.4", "images": [{"path": "0"}]}}
        ).create_group("0")
    channel = {"color": "00FF00", "window": {"min": 0, "max": 255, "start": 0, "end": 255}}
    add_image(image, IMAGE, omero={"version": "0.4", "channels": [channel] * 2}, mine=1)
    labels = image.create_group("labels", attributes={"labels": ["cells"]})
    add_image(labels.create_group("cells"), IMAGE // 99, **{"image-label": {"version": "0.4"}})
    cj.convert(tmp_path / "old", tmp_path / "new", zarr_format=3, chunks={"x": 16}, shards="auto")
    cj.convert(tmp_path / "new", tmp_path / "back", zarr_format=2, chunks=(1, 32, 32))
    for name, version in ("old", "0.4"), ("new", "0.5"), ("back", "0.4"):
        opened = zarr.open_group(tmp_path / name, mode="r")
        for path in "", image.path, f"{image.path}/labels/cells".lstrip("/"):
            assert ome_zarr_models.open_ome_zarr(opened[path] if path else opened).ome_zarr_version == version
        assert cj.compare(tmp_path / "old", tmp_path / name).ok
    assert contents(tmp_path / "back").keys() == contents(tmp_path / "old").keys()
    assert dict(zarr.open_group(tmp_path / "back", path=image.path).attrs) == dict(image.attrs)


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["Png()", "Jpeg2k(reversible=True)", "Jpeg(level=60)"])
def test_a_third_party_codec_is_applied_and_carried_between_formats(codec, tmp_path):
    dataset = xr.Dataset(
        {"image": (("y", "x"), IMAGE[0]), "weights": (("y", "x"), field((64, 48), "f8"))},
        {"x": np.arange(48, dtype="u1")},
    )
    dataset.to_zarr(tmp_path / "old", consolidated=False, encoding={"image": {"chunks": (40, 40)}})
    source = """
        import importlib, sys, warnings, zarr, codecjar as cj
        warnings.simplefilter("error")
        codec = sys.argv[1]
        formats = [2, 3] if sys.argv[2] == "True" else [2]
        for first in formats:
            module = importlib.import_module("imagecodecs." + {2: "numcodecs", 3: "zarr"}[first])
            given = eval(codec, vars(module))
            changes = cj.convert("old", f"{first}", zarr_format=first, codecs=given).changes
            assert "imagecodecs_" in changes["image"].codecs[0] and changes["x"].max_error == 0
            assert cj.compare("old", f"{first}", max_error=99 if "level" in codec else 0).ok
            if len(formats) == 2:
                report = cj.convert(f"{first}", f"{first}-other", zarr_format=5 - first)
                assert report.copied == report.chunks and "imagecodecs_" in report.changes["image"].codecs[0]
                one, other = (zarr.open_array(f"{first}{name}/image")[...] for name in ("", "-other"))
                assert (one == other).all()
        print("done")
        """
    assert run_python(source, codec, HAS_IMAGECODECS_ZARR, cwd=tmp_path) == "done\n"


def test_malformed_ome_zarr_metadata_is_carried_as_it_is(tmp_path):
    image = {"version": "0.4", "axes": [{"name": "x"}], "datasets": [{"path": 0}]}
    group = zarr.open_group(tmp_path / "a", zarr_format=2, attributes={"multiscales": [image]})
    group.create_array("0", data=np.arange(3))
    cj.convert(tmp_path / "a", tmp_path / "b")
    assert zarr.open_group(tmp_path / "b").attrs["multiscales"] == [image]
