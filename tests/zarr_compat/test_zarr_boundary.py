"""What codecjar needs of zarr, and what it does to zarr's global state."""

import importlib.util
import itertools
import pickle
import threading

import numcodecs.registry
import numpy as np
import pytest
import zarr
import zarr.buffer
from packaging.version import Version
from zarr.core.array_spec import ArraySpec
from zarr.core.group import GroupMetadata
from zarr.core.sync import sync

import codecjar as cj
from codecjar._zarr_compat import requirements
from codecjar.zarr_bridge import registration

from helpers.support import run_python

SETTING = "codec_pipeline.path"


def keeps_a_missing_value():
    """Return whether codecjar's engine is in use, which alone honours `_FillValue`.

    Under zarr's pipeline, BitRound turns -999 into -992.
    """
    array = zarr.create_array(
        {}, shape=1, dtype="f4", filters=[cj.BitRound(4)], attributes={"_FillValue": -999.0}
    )
    array[:] = -999
    return array[0] == -999


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_nested_calls_of_enable_can_be_disabled_in_any_order(order):
    before = zarr.config.get(SETTING)
    calls = [cj.enable() for _ in range(3)]
    for index in order:
        assert keeps_a_missing_value()
        calls[index].disable()
        calls[index].disable()
    assert zarr.config.get(SETTING) == before
    assert not keeps_a_missing_value()


def test_enable_restores_a_setting_that_was_made_between_two_calls():
    before = zarr.config.get(SETTING)
    with cj.enable():
        zarr.config.set({SETTING: before})
        with cj.enable():
            assert keeps_a_missing_value()
        assert not keeps_a_missing_value()


def test_threads_can_call_enable_concurrently():
    before = zarr.config.get(SETTING)
    results = []

    def work():
        for _ in range(10):
            with cj.enable():
                results.append(keeps_a_missing_value())

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 40
    assert zarr.config.get(SETTING) == before


def registered_classes():
    """Return what the registries of zarr and of numcodecs hold for the names that codecjar adds."""
    (registries,) = (value for name, value in vars(zarr.registry).items() if "codec_registries" in name)
    names = {name: dict(classes) for name, classes in registries.items() if name in CODECJAR_ONLY_NAMES}
    return names, {name: numcodecs.registry.codec_registry.get(name) for name in CODECJAR_ONLY_NAMES}


CODECJAR_ONLY_NAMES = {
    "reshape",
    "packbits",
    "bitround",
    "imagecodecs_delta",
    "imagecodecs_sperr",
    "imagecodecs_jpegxl",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("zarr_format", "codec", "shards"),
    [(3, "Reshape([-1])", None), (3, "AxisDelta(1)", (4, 6)), (2, "AxisDelta(1)", None)],
)
def test_codecjars_functions_register_no_codec_names(zarr_format, codec, shards, tmp_path):
    """This runs in a new process, where nothing else has registered these names."""
    run_python(
        f"""
        import pickle, sys, numpy as np, xarray as xr, zarr, codecjar as cj
        from codecjar import _zarr_compat

        def refuse(*arguments):
            raise AssertionError("a name was registered")

        _zarr_compat.lend_to_format_2 = _zarr_compat.lend_to_format_3 = refuse
        data = np.arange(24, dtype="i4").reshape(4, 6)
        old, new = sys.argv[1] + "/old", sys.argv[1] + "/new"
        options = dict(chunks=(2, 3), shards={shards}, zarr_format={zarr_format})
        tree = xr.DataTree.from_dict({{"g": xr.Dataset({{"a": (("y", "x"), data)}})}})
        cj.convert(tree, old, codecs={{"g/a": [cj.{codec}, cj.Zstd()]}}, **options)
        cj.convert(old, new, chunks=(4, 3))
        assert cj.verify(new).ok and cj.compare(old, new).ok
        for use_consolidated in True, False:
            group = pickle.loads(pickle.dumps(cj.open_group(new, use_consolidated=use_consolidated)))
            assert sorted(dict(group.members(None))) == ["g", "g/a"]
            found = [group["g/a"], group["g"]["a"], group.require_array("g/a", shape=(4, 6), dtype="i4")]
            for array in *found, cj.open_array(new, path="g/a"):
                assert (pickle.loads(pickle.dumps(array))[...] == data).all()
        array.append(data)
        assert (cj.open_array(new + "/g/a")[4:] == data).all()
        """,
        tmp_path,
    )


def test_unpickling_a_sharded_zarr_array_temporarily_registers_only_its_own_codecs():
    class RegistrySnapshot:
        """Unpickles as the state of the registries at that moment."""

        def __reduce__(self):
            return registered_classes, ()

    data = np.arange(24, dtype="i4").reshape(4, 6)
    array = zarr.create_array({}, data=data, chunks=(2, 3), shards=(4, 6), filters=[cj.Reshape([-1])])
    before = registered_classes()
    copy, during = pickle.loads(pickle.dumps([array, RegistrySnapshot()]))
    assert during[0].keys() - before[0].keys() == {"reshape"}
    assert during[1] == before[1]
    assert registered_classes() == before
    np.testing.assert_array_equal(copy[...], data)


@pytest.mark.parametrize("shards", [None, (4, 4)])
@pytest.mark.parametrize(
    ("filters", "change"),
    [
        ([cj.BitRound(3)], {"dtype": "i4"}),
        ([cj.FixedScaleOffset(0, 2, "f4", "u1")], {"fill_value": np.nan}),
        ([cj.AxisDelta(1)], {"shape": 4}),
    ],
)
def test_codecs_from_an_existing_array_are_validated_for_another(filters, change, shards):
    usual = {"shape": (4, 4), "dtype": "f4"}
    array = cj.create_array({}, **usual, chunks=(2, 2), shards=shards, codecs=filters)
    for existing in array, pickle.loads(pickle.dumps(array)):
        outcomes = []
        for codecs in existing.filters, pickle.loads(pickle.dumps(existing.filters)):
            try:
                outcomes.append(zarr.create_array({}, **usual | change, filters=codecs).shape)
            except cj.ConfigError as error:
                outcomes.append(str(error))
        assert outcomes[0] == outcomes[1]  # a pickle keeps only the fields
        assert isinstance(outcomes[0], str) or Version(zarr.__version__) < Version("3.5")


def test_open_group_refuses_a_misspelt_argument(tmp_path):
    zarr.open_group(tmp_path)
    with pytest.raises(TypeError, match="moed"):
        cj.open_group(tmp_path, moed="r")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_hierarchy_is_created_beside_codecs_that_zarr_lacks(tmp_path):
    cj.open_group(tmp_path).create_array("a", shape=8, dtype="i4", codecs=cj.Reshape([-1]))
    with cj.enable():
        zarr.consolidate_metadata(tmp_path)
    group = cj.open_group(tmp_path)
    known = []

    class RecordsRegistrations(zarr.storage.WrapperStore):
        async def set(self, key, value):
            known.append(any(count for count in registration._users.values()))
            await super().set(key, value)

    watched = cj.open_group(store := RecordsRegistrations(group.store))
    created = dict(watched.create_hierarchy({"new": GroupMetadata(), "b/c": group["a"].metadata}))
    assert sorted(created) == ["b", "b/c", "new"]
    assert all(node.store is store for node in created.values())
    assert created["b/c"][:].tolist() == [0] * 8
    assert known == [False] * 3
    with pytest.raises(zarr.errors.ContainsArrayError):
        dict(group.create_hierarchy({"a": GroupMetadata()}))


def test_an_array_created_while_another_is_being_opened_is_still_validated():
    class CreatesArrayOnGet(zarr.storage.MemoryStore):
        async def get(self, *arguments, **options):
            codec = cj.FixedScaleOffset(0, 1, dtype="f4", astype="u1")
            with pytest.raises(cj.ConfigError, match="fill_value"):
                await zarr.api.asynchronous.create_array(
                    {}, shape=1, dtype="f4", fill_value=np.nan, filters=[codec]
                )
            return await super().get(*arguments, **options)

    zarr.create_array(items := {}, shape=1, dtype="u1", fill_value=7)
    assert cj.open_array(CreatesArrayOnGet(items))[0] == 7


def test_the_mode_w_replaces_an_array_whose_codecs_zarr_lacks(tmp_path):
    cj.create_array(tmp_path, shape=8, dtype="i4", codecs=cj.Reshape([-1]))
    cj.open_array(zarr.storage.StorePath(zarr.storage.LocalStore(tmp_path)), mode="w", shape=3, dtype="f4")
    assert zarr.open_array(tmp_path).shape == (3,)
    with pytest.warns(zarr.errors.ZarrRuntimeWarning, match="write_empty_chunks"):
        cj.open_array(tmp_path, write_empty_chunks=True)


@pytest.mark.skipif(Version(zarr.__version__) < Version("3.2"), reason="it has no rectilinear grids")
def test_a_rectilinear_array_is_unpickled_without_changing_zarrs_configuration(tmp_path, monkeypatch):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        pickled = pickle.dumps(cj.create_array(tmp_path, data=np.arange(6), chunks=[[1, 1, 4]]))
    monkeypatch.setattr(type(zarr.config), "set", lambda *_: pytest.fail("the configuration was changed"))
    assert pickle.loads(pickled)[:].tolist() == list(range(6))


def test_opening_applies_a_configuration():
    zarr.create_array(store := {}, shape=1, dtype="u1")
    cj.open_array(store, config={"write_empty_chunks": True})[:] = 0
    assert "c/0" in store


def test_the_entry_point_loads_nothing_but_itself():
    run_python("""
        import sys, zarr
        zarr.create_array({}, shape=1, dtype="u1")
        loaded = sorted(name for name in sys.modules if name.startswith("codecjar"))
        assert loaded == ["codecjar", "codecjar.engine", "codecjar.engine.zarr_pipeline"], loaded
    """)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("removal", "named"),
    [
        ("del zarr.storage._utils._normalize_byte_range_index", "_normalize_byte_range_index"),
        ("del zarr.core.indexing.check_fields", "check_fields"),
        ("sys.modules['zarr.storage._utils'] = None", "zarr.storage._utils"),
        ("del zarr.storage.ZipStore._sync_open", "_sync_open"),
        ("del zarr.storage.ZipStore.__annotations__['_zf']", "_zf"),
    ],
)
def test_a_zarr_that_lacks_a_private_name_works_until_codecjars_pipeline_is_selected(removal, named):
    printed = run_python(f"""
        import sys, zarr, zarr.storage._utils
        {removal}
        assert zarr.create_array({{}}, shape=2, dtype="u1", fill_value=7)[:].tolist() == [7, 7]

        import codecjar as cj

        def select():
            with zarr.config.set({{"codec_pipeline.path": "codecjar.ZarrPipeline"}}):
                zarr.create_array({{}}, shape=2, dtype="u1")

        for use in select, lambda: cj.enable(), lambda: cj.open_array({{}}):
            try:
                use()
            except cj.MissingDependencyError as error:
                print(error)
    """)
    messages = printed.splitlines()
    assert len(messages) == 3
    for message in messages:
        assert f"codecjar {cj.__version__} cannot work with zarr {zarr.__version__}" in message
        assert named in message


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (zarr.AsyncArray, "_get_selection"),
        (zarr.AsyncArray, "_set_selection"),
        (zarr.abc.store.Store, "_ensure_open"),
        (zarr.abc.store.Store, "_check_writable"),
    ],
)
def test_a_renamed_method_is_noticed(owner, name, monkeypatch):
    from codecjar._zarr_compat import check_private_attributes

    monkeypatch.delattr(owner, name)
    with pytest.raises(cj.MissingDependencyError, match=name):
        check_private_attributes()


def test_zarr_has_the_stored_document_attribute_exactly_if_it_repairs_metadata():
    """Older zarr lacks the attribute, so codecjar could not notice at run time that it had been renamed."""
    metadata = zarr.create_array({}, shape=1, dtype="u1").metadata
    repairs = importlib.util.find_spec("zarr.core.metadata.repair") is not None
    assert repairs or Version(zarr.__version__) < Version("3.5")
    assert hasattr(metadata, "_stored_document") == repairs == requirements.ZARR_REPAIRS_METADATA


def test_the_pipeline_offers_all_of_zarrs_interface():
    data = np.arange(6, dtype="i4")
    with cj.enable():
        array = zarr.create_array({}, data=data, compressors=cj.CRC32C())
    pipeline = pickle.loads(pickle.dumps(array.async_array.codec_pipeline))
    assert pipeline == array.async_array.codec_pipeline
    assert list(pipeline) == list(array.metadata.codecs)
    assert callable(pipeline.read_batch)

    prototype = zarr.buffer.default_buffer_prototype()
    spec = ArraySpec(data.shape, array.metadata.dtype, 0, array.async_array.config, prototype)
    if Version(zarr.__version__) >= Version("3.5"):  # in 3.1.6, this method of zarr's own pipeline fails
        assert pipeline.evolve_from_array_spec(spec) == pipeline
    (encoded,) = sync(pipeline.encode([(prototype.nd_buffer.from_numpy_array(data), spec)]))
    (decoded,) = sync(pipeline.decode([(encoded, spec)]))
    assert encoded.to_bytes()[:-4] == data.tobytes()
    assert pipeline.compute_encoded_size(data.nbytes, spec) == len(encoded)
    assert decoded.as_numpy_array().tolist() == data.tolist()
    assert (pipeline.supports_partial_decode, pipeline.supports_partial_encode) == (False, False)
