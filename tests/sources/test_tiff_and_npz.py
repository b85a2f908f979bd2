"""TIFF and NumPy files, and files at URLs, checked with their own libraries."""

import functools
import http.server
import threading
import zipfile

import numpy as np
import pytest
import rasterio
import tifffile
import zarr
from ome_zarr_models import v04, v05

import codecjar as cj

from helpers.source_files import assert_strict_json, convert_reporting, load

IMAGE = np.random.default_rng(0).integers(0, 255, (2, 3, 65, 64), "u1")


def pyramid(path, axes, **metadata):
    """Write an OME-TIFF with a full and a half resolution, and return the values of both levels."""
    data = IMAGE[0].transpose(1, 2, 0) if axes == "YXS" else IMAGE[(0,) * (4 - len(axes))]
    half = data[tuple(slice(None, None, 2 if axis in "YX" else 1) for axis in axes)]
    options = {"photometric": "rgb" if "S" in axes else "minisblack", "tile": (16, 16)}
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(data, subifds=1, metadata={"axes": axes, **metadata}, **options)
        file.write(half, subfiletype=1, **options)
    return data, half


@pytest.mark.slow
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("axes", ["YX", "CYX", "CZYX", "TCYX", "ZCYX", "YXS"])
def test_a_pyramid_is_valid_ome_zarr_or_a_plain_group(axes, zarr_format, tmp_path):
    levels = pyramid(path := tmp_path / "a.ome.tif", axes, PhysicalSizeX=0.25, PhysicalSizeY=0.5)
    cj.convert(path, target := tmp_path / "b", zarr_format=zarr_format)
    group = zarr.open_group(target, mode="r")
    for name, values in zip("01", levels, strict=True):
        np.testing.assert_array_equal(group[name][...], values)
    assert group.attrs["ImageDescription"] == tifffile.tiffcomment(path)
    assert cj.compare(path, target).ok
    if axes in ("ZCYX", "YXS"):
        assert not {"ome", "multiscales"} & set(group.attrs)
        np.testing.assert_array_equal(load(target)["1"], levels[1], strict=True)
        return
    image = (
        v05.Image.from_zarr(group).attributes.ome
        if zarr_format == 3
        else v04.Image.from_zarr(group).attributes
    )
    scales = [level.coordinateTransformations[0].scale[-2:] for level in image.multiscales[0].datasets]
    assert (scales, image.multiscales[0].axes[-1].unit) == ([[0.5, 0.25], [1, 0.5]], "micrometer")


def test_an_image_without_one_of_its_levels_is_still_valid(tmp_path):
    pyramid(path := tmp_path / "a.ome.tif", "CYX")
    cj.convert(path, tmp_path / "b", exclude="1")
    image = v05.Image.from_zarr(zarr.open_group(tmp_path / "b", mode="r"))
    assert [level.path for level in image.attributes.ome.multiscales[0].datasets] == ["0"]
    assert cj.compare(path, tmp_path / "b", exclude="1").ok


def test_descriptive_tags_become_attributes(tmp_path):
    # GeoTIFF's tags ModelPixelScale (33550), ModelTiepoint (33922) and GeoKeyDirectory (34735), for
    # EPSG:32633.
    keys = (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633)
    tags = [
        (33550, "d", 3, (30.0, 30.0, 0.0)),
        (33922, "d", 6, (0, 0, 0, 5e5, 46e5, 0)),
        (34735, "H", 16, keys),
    ]
    tifffile.imwrite(geo := tmp_path / "geo.tif", IMAGE[0, 0], extratags=tags, metadata=None)
    metadata = {"axes": "ZCYX", "spacing": 3.5, "unit": "um"}
    tifffile.imwrite(imagej := tmp_path / "ij.tif", IMAGE, imagej=True, resolution=(4, 4), metadata=metadata)
    for make_source in str, cj.open_tiff:
        cj.convert(make_source(geo), target := {})
        found = zarr.open_array(target).attrs
        assert (found["GeoKeyDirectoryTag"], found["ModelPixelScaleTag"]) == (list(keys), [30, 30, 0])
        assert found["geotiff"]["ProjectedCSTypeGeoKey"] == 32633
        del found["GeoKeyDirectoryTag"]
        assert "GeoKeyDirectoryTag" in cj.compare(geo, target).arrays[""].differences[0]
    cj.convert(imagej, tmp_path / "b")
    found = zarr.open_array(tmp_path / "b").attrs
    assert (found["imagej"]["spacing"], found["XResolution"]) == (3.5, [4, 1])
    assert_strict_json(tmp_path / "b")


def test_tags_of_later_pages_are_reported(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        for number, page in enumerate(IMAGE[0]):
            file.write(page, description="bad frame" if number == 1 else "frame", metadata=None)
    (warning,) = convert_reporting(path, {}).warnings
    assert "'ImageDescription' differs from page to page" in warning


@pytest.mark.parametrize(
    "options", [{"count": 1, "tiled": True}, {"count": 2}, {"count": 2, "interleave": "band"}], ids=str
)
def test_a_gdal_geotiff_keeps_its_scale_and_its_world_file_is_reported(options, tmp_path):
    data = np.random.default_rng(0).random((options["count"], 301, 517), "f4")
    data[:, 250:, :300] = np.nan
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 46e5)}
    shape = {"height": 301, "width": 517, "dtype": "float32"}
    with rasterio.open(
        path := tmp_path / "a.tif", "w", compress="lerc_zstd", **options, **georeference, **shape
    ) as file:
        file.write(data)
        file.scales = [10.0] * file.count
        file.build_overviews([2, 4])
    (tmp_path / "a.tfw").touch()
    (warning,) = convert_reporting(path, tmp_path / "b").warnings
    assert "a.tfw" in warning
    found = load(tmp_path / "b")["0"].transpose(..., "Y", "X")
    np.testing.assert_allclose(found.values.reshape(data.shape), 10 * data.astype("f8"), rtol=1e-6)


def test_deep_levels_have_their_nominal_scales(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        for level in range(8):
            data = np.zeros((1030, 2050), "u1")[:: 2**level, :: 2**level]
            file.write(data, subifds=None if level else 7, subfiletype=bool(level), compression="zlib")
    cj.convert(path, target := {})
    levels = zarr.open_group(target).attrs["ome"]["multiscales"][0]["datasets"]
    assert [level["coordinateTransformations"][0]["scale"] for level in levels] == [
        [2**n] * 2 for n in range(8)
    ]


def test_a_page_outside_every_image_is_converted(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif", ome=True) as file:
        file.write(IMAGE[0, 0])
    with tifffile.TiffWriter(path, append="force") as file:
        file.write(IMAGE[1, 0, :9], metadata=None)
    cj.convert(path, target := {})
    found = zarr.open_group(target)
    assert (found["0"][...].tolist(), found["1"][...].tolist()) == (
        IMAGE[0, 0].tolist(),
        IMAGE[1, 0, :9].tolist(),
    )


def test_an_image_whose_pages_are_absent_is_refused(tmp_path):
    described = tifffile.OmeXml()
    described.addimage("u1", (3, 65, 64), (3, 1, 1, 65, 64, 1), axes="ZYX")
    xml = described.tostring().replace('PlaneCount="3"', 'PlaneCount="2"')
    tifffile.imwrite(path := tmp_path / "a.ome.tif", IMAGE[0, :2], description=xml, metadata=None)
    assert "1 of its 3 pages are absent" in cj.info(path)[""].problem
    with pytest.raises(cj.ConfigError, match="pages are absent"):
        cj.convert(path, {})


@pytest.mark.parametrize(
    ("layout", "chunks"), [({"rowsperstrip": 1}, (750, 1100)), ({"tile": (64, 64)}, (768, 576))], ids=str
)
def test_strips_and_small_tiles_are_merged(layout, chunks, tmp_path):
    data = np.tile(IMAGE[0, 0], (24, 18))[:1500, :1100]
    tifffile.imwrite(path := tmp_path / "a.tif", data, compression="zlib", **layout)
    cj.convert(path, target := {})
    assert zarr.open_array(target).chunks == chunks
    np.testing.assert_array_equal(zarr.open_array(target)[...], data)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_file_is_a_group(save, tmp_path):
    arrays = {
        "layer/weights": np.asfortranarray(IMAGE.astype(">f4")),
        "step": np.array(3),
        "words": np.array(["é", ""]),
        "table": np.array([(1, 2.5)], [("größe", "i2"), ("値", "f8")]),
        "none": np.empty((0, 2)),
    }
    with pytest.warns(UserWarning, match="format 3.0"):
        save(path := tmp_path / "a.npz", objects=np.array([{}]), **arrays)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README", "text")
    with pytest.raises(cj.ConfigError, match=r"pickled.*exclude=\['objects'\]"):
        cj.convert(path, {})
    (warning,) = convert_reporting(path, target := {}, exclude=["objects"]).warnings
    assert warning.startswith("README")
    for name, values in arrays.items():
        np.testing.assert_array_equal(zarr.open_array(target, path=name)[...], values)
    assert cj.compare(path, target, exclude=["objects"]).ok


def test_a_bit_flip_or_truncation_in_an_npz_file_is_reported(tmp_path):
    np.savez(path := tmp_path / "a.npz", a=np.tile(IMAGE, 4))
    data = bytearray(path.read_bytes())
    data[50_000] ^= 1
    for content in data, data[:-30]:
        path.write_bytes(content)
        assert cj.verify(path).damaged


@pytest.fixture
def website(tmp_path):
    """The address of a server for `tmp_path`, and the list of what it was asked for."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(f"{self.command} {self.path}")

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.mark.parametrize("query", ["", "?sig=a%2Fb%3D*[1]&se=2030-01-01T00%3A00"])
def test_a_url_is_fetched_each_time_with_its_query_string_unchanged(query, website, tmp_path):
    address, requests = website
    for values in [1.0] * 10, [2.0] * 12:
        np.save(tmp_path / "latest.npy", values)
        cj.convert(f"{address}/latest.npy{query}", target := {})
        assert zarr.open_array(target)[...].tolist() == values
    assert requests == [f"GET /latest.npy{query}"] * 2
    with pytest.raises(FileNotFoundError, match=r"gone\.npy does not exist"):
        cj.info(f"{address}/gone.npy{query}")


def test_an_imagej_description_on_a_later_image_is_carried(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(np.ones((4, 4), "u1"), metadata=None)
        file.write(np.full((2, 3), 7, "u2"), metadata=None, description="ImageJ=1.11a\nimages=1\n")
    cj.convert(path, target := {})
    second = zarr.open_group(target)["1"]
    assert second[...].tolist() == [[7] * 3] * 2
    assert second.attrs["ImageDescription"].startswith("ImageJ")
