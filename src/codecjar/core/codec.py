"""`Codec`, the base class of all codecs.

It makes each subclass an immutable, hashable and picklable value, derives the stored metadata from the
fields, and defines the optional hooks that a codec may override. `codecjar.zarr_bridge.zarr_codec` adds
the methods that zarr calls, and `codecjar.codecs.roles` adds `encode_chunk` and `decode_chunk`.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NoReturn, Self, TypeVar, dataclass_transform

import numcodecs

from codecjar._types import JSONObject
from codecjar._zarr_compat import Numcodec
from codecjar.core import registry
from codecjar.core.params import freeze, thaw
from codecjar.core.traits import Goal, Traits, Validation
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec

T = TypeVar("T")

_TRAIT_NAMES = [field.name for field in dataclasses.fields(Traits)]
_RENAMED_TRAITS = {"cell_by_cell": "elementwise"}
"""Maps the names that traits had in codecjar 0.2.0, which still work, to their current names."""
_FORMAT_TRAITS = "also_read_as", "format_2_id", "hdf5_argument", "readers"
"""The traits that describe a stored format, and so don't pass to a subclass with its own `codec_name`."""


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Codec:
    """The base of all codecs.

    To write a codec, subclass `ArrayArrayCodec`, `ArrayBytesCodec` or `BytesBytesCodec`. The subclass becomes
    a frozen dataclass of its annotated fields. With `codec_name=` in its class statement it is also
    registered under that name, with codecjar and with zarr. Further keywords there declare *traits*, which
    are facts about the codec, such as `finds_damage=True`.

    Raises:
        ConfigError: A subclass is defined inside a function, or its `codec_name` is invalid or taken.

    Examples:
        >>> import pickle
        >>> import codecjar as cj
        >>> codec = cj.Zlib(level=3)
        >>> codec.to_dict()
        {'name': 'numcodecs.zlib', 'configuration': {'level': 3}}
        >>> cj.Zlib.from_dict(codec.to_dict()) == codec
        True
        >>> pickle.loads(pickle.dumps(codec)) == codec
        True
    """

    __module__ = "codecjar"
    __dataclass_fields__: ClassVar[dict[str, Any]]

    codec_name: ClassVar[str]
    _traits: ClassVar[Traits] = Traits()
    # An instance gets a `Validation` once its array is known to exist or has passed validation. The methods
    # that zarr calls then skip the checks that are meant for new arrays.
    _validation: ClassVar[Validation | None] = None

    def __init_subclass__(cls, *, codec_name: str | None = None, **keywords: object) -> None:
        keywords = _with_current_names(keywords)
        declared = {name: keywords.pop(name) for name in _TRAIT_NAMES if name in keywords}
        super().__init_subclass__(**keywords)
        if "<locals>" in cls.__qualname__:
            raise ConfigError(
                f"{cls.__qualname__} is defined inside a function, where pickle cannot find it by name: "
                "move the class to the top level of a module"
            )
        if codec_name is not None and (not isinstance(codec_name, str) or not codec_name):
            raise ConfigError(f"{cls.__name__}: codec_name must be a non-empty string, not {codec_name!r}")
        # `@dataclass(slots=True)` copies a class, and so runs this method again on a finished dataclass.
        if "__dataclass_fields__" not in vars(cls):
            dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
            # The base class's two methods keep the codec frozen. If the generated methods stayed, a user's
            # own `@dataclass(frozen=True)` would refuse to overwrite them.
            del cls.__setattr__, cls.__delattr__
            cls.__init__ = _freeze_arguments(cls.__init__)  # type: ignore[method-assign]
            cls._traits = _replace_traits(cls._traits, _traits_to_reset(cls, codec_name) | declared)
            if codec_name is not None:
                cls.codec_name = codec_name
            _reset_inherited_factories(cls)
        if registry.is_built_in(cls):
            cls.__module__ = "codecjar"  # Pickles refer to the class there, so its own module can move.
        if "codec_name" in vars(cls) and (cls._traits.stored_as is not None or registry.is_built_in(cls)):
            registry.register(cls)

    def declare(self, **traits: object) -> None:
        """Set traits that depend on the fields, in place. Call this only in `__post_init__`.

        Args:
            **traits: The same keywords that the class statement takes.
        """
        # The codec is frozen, but still being built.
        object.__setattr__(self, "_traits", _replace_traits(self._traits, _with_current_names(traits)))

    def declaring(self, **traits: object) -> Self:
        """Return this codec with traits that depend on the data, leaving `self` as it is. For `resolve`.

        Args:
            **traits: The same keywords that the class statement takes.

        Returns:
            An equal codec that has these traits.
        """
        traits = _with_current_names(traits)
        if all(getattr(self._traits, name) == value for name, value in traits.items()):
            return self
        return self._equal_codec_with(_traits=_replace_traits(self._traits, traits))

    def _with_validation(self, validation: Validation | None) -> Self:
        """Return an equal codec that carries this record of validation, or no record for `None`."""
        return self if validation == self._validation else self._equal_codec_with(_validation=validation)

    def _equal_codec_with(self, **attributes: object) -> Self:
        """Return a copy with other values for attributes that aren't fields, and so don't affect equality."""
        duplicate = copy.copy(self)
        # `copy` goes through `__getstate__`, which keeps only the fields, so the other attributes are copied
        # here. The plans that `ZarrCodec` caches depend on them, and so start empty.
        vars(duplicate).update(vars(self), _plans={}, **attributes)
        return duplicate

    @classmethod
    def load_libraries(cls) -> None:
        """Import everything that encoding and decoding will need.

        codecjar calls this when it opens an array, so that a process that forks during a read doesn't
        inherit a half-finished import.

        Raises:
            MissingDependencyError: A library is not installed, or is too old.
        """
        cls._traits.import_library()

    # What the codec does to an array

    def resolve(self, spec: ArraySpec) -> Self:
        """Fill in the fields that this codec infers from its input.

        This must not raise for input that the codec cannot encode: that is the job of `check_spec`.

        Args:
            spec: The codec's input.

        Returns:
            The completed codec. By default, this codec.
        """
        return self

    def error_bound(self, data: Array, spec: ArraySpec) -> float | Array:
        """Return the most that encoding and decoding may change a value.

        Whatever the bound, NaN, infinities, the fill value and the array's missing values still come back
        exactly, or the write raises.

        Args:
            data: The values to be encoded.
            spec: Describes `data`.

        Returns:
            A number, or an array that broadcasts against `data`. The default is 0, for an exact codec.
        """
        return 0

    def lossless_twin(self) -> Self | None:
        """Return an exact codec whose chunks this codec can decode, or `None` if there is none.

        It is the fallback for values that must not change, or that have been through a lossy codec already.
        """
        return None

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        """Estimate the memory needed for one chunk, besides the input and the output.

        Args:
            spec: The chunk, as it is before this codec encodes it.
            encoding: True for encoding, and false for decoding.

        Returns:
            Roughly the peak number of bytes.
        """
        return 0

    def adapted_to(self, spec: ArraySpec) -> Self | None:
        """Adapt this codec to one of many arrays that share a list of codecs, like a dataset's variables.

        Args:
            spec: The codec's input in that array.

        Returns:
            The codec to use, or `None` to leave this codec out for that array.
        """
        return self

    @classmethod
    def propose(cls, goal: Goal) -> "Iterable[Self | Sequence[Codec]]":
        """Offer configurations of this codec for `codecjar.suggest` to try.

        Args:
            goal: The data and the error that is allowed.

        Returns:
            Candidates, each of which is a codec or a list of codecs that work together. By default, none.
        """
        return ()

    @classmethod
    def refinements(cls, goal: Goal) -> Iterable[Self]:
        """Offer exact filters, which `suggest` adds after the other filters for as long as they help.

        Args:
            goal: The data after the filters that have been chosen so far.

        Returns:
            The filters to try. By default, none.
        """
        return ()

    # Validation

    def check_spec(self, spec: ArraySpec) -> None:
        """Check the dtype of the codec's input.

        Args:
            spec: The input. Its shape may be that of the whole array, or a placeholder.

        Raises:
            ConfigError: This codec cannot encode arrays of `spec.dtype`.
        """

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Check the shape of a chunk. Under zarr's own pipeline, the shape is not known until encoding.

        Args:
            shape: The shape of the codec's input.

        Raises:
            ConfigError: This codec cannot encode chunks of this shape.
        """

    def check_fill_value(self, spec: ArraySpec) -> None:
        """Check the fill value of a new array. Existing arrays are not checked.

        Args:
            spec: The codec's input.

        Raises:
            ConfigError: `spec.fill_value` would not come back exactly.
        """

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        """Check that the other libraries that implement this codec could read a new array.

        Args:
            spec: The codec's input.
            zarr_format: The new array's format, 2 or 3.

        Raises:
            ConfigError: The libraries that the trait `readers` names could not read the array back.
        """

    # How the codec is stored

    def to_dict(self) -> dict[str, Any]:
        """Return zarr's format 3 metadata for this codec: a dict with a `"name"` and a `"configuration"`.

        Raises:
            ConfigError: The class has no `codec_name`, or a field has not been inferred yet.
        """
        name = self._traits.stored_as or getattr(self, "codec_name", None)
        if name is None:
            raise ConfigError(
                f"{self._display_name} cannot be stored: add codec_name= to its class statement"
            )
        return {"name": name, "configuration": self.stored_config(3)}

    def to_numcodecs(self) -> Numcodec:
        """Return the equivalent numcodecs codec, as zarr's format 2 needs.

        numcodecs' classes make none of codecjar's checks against losing data.

        Raises:
            ConfigError: Format 2 cannot express this codec.
            MissingDependencyError: The codec needs an optional library that is not installed.
        """
        if self._traits.format_2_id is None:
            raise ConfigError(f"{self._display_name} has no numcodecs equivalent: use zarr_format=3")
        if self._traits.extra is not None:
            self._traits.import_library()
        return self._build_numcodec({"id": self._traits.format_2_id, **self.stored_config(2)})

    def _build_numcodec(self, config: JSONObject) -> Numcodec:
        codec: Numcodec = numcodecs.get_codec(config)
        return codec

    def stored_config(self, zarr_format: int) -> dict[str, Any]:
        """Return the configuration to store in an array's metadata.

        Args:
            zarr_format: The array's format, 2 or 3.

        Returns:
            JSON values, without the codec's name or id. By default, the fields.
        """
        return {name: thaw(value) for name, value in self._fields().items()}

    def for_format(self, zarr_format: int, spec: ArraySpec | None = None) -> Self:
        """Prepare this codec for a new array. Override this if the two formats store different fields.

        Args:
            zarr_format: The new array's format, 2 or 3.
            spec: In format 2, the codec's input. A shape with a zero in it stands for an unknown shape.

        Returns:
            The codec to use. By default, this codec.
        """
        return self

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Build the codec from stored metadata.

        This is more tolerant than the constructor, since other libraries store values that it refuses. For
        example, a compression level that is out of range is clamped.

        Args:
            data: Format 2 metadata with an `"id"`, or format 3 metadata with a `"name"`.

        Returns:
            The codec.

        Raises:
            ConfigError: The metadata is that of another codec, or its parameters cannot be used.
        """
        if "id" in data:
            name = data["id"]
            config = {key: value for key, value in data.items() if key != "id"}
        else:
            name = data.get("name")
            config = dict(data.get("configuration") or {})
            config.pop("id", None)
        if not _has_stored_name(cls, str(name)):
            raise ConfigError(f"{cls.__name__} cannot be built from the metadata of {name!r}")
        ignored = registry.ignored_settings(cls)
        # Freezing and thawing makes a deep copy, with plain Python values in place of NumPy's.
        config = {key: value for key, value in thaw(freeze(config)).items() if key not in ignored}
        cls.normalise_stored_config(config)
        try:
            return _build_tolerantly(cls, config, cls._traits.encoding_only)
        except TypeError as error:
            raise ConfigError(
                f"{cls.__name__} cannot take the stored parameters {config}: {error}"
            ) from error

    @classmethod
    def normalise_stored_config(cls, config: JSONObject) -> None:
        """Rewrite a stored configuration so that the constructor accepts it.

        Args:
            config: The configuration, which may come from another library. Change it in place.
        """

    def hdf5_options(self, spec: ArraySpec) -> Mapping[str, object]:
        """Express this codec in HDF5. A codec that declares `hdf5_argument` must override this.

        Args:
            spec: The dataset to be created.

        Returns:
            Keyword arguments for h5py's `create_dataset`. An empty dict leaves the codec out.
        """
        raise NotImplementedError

    @classmethod
    def from_netcdf(cls, name: str, level: int, encoding: Mapping[str, object]) -> Self | None:
        """Build the codec that corresponds to a netCDF variable's compression.

        Args:
            name: The compression method as xarray reports it, such as `"zlib"`.
            level: The compression level.
            encoding: The variable's whole xarray encoding.

        Returns:
            The codec, or `None` if this class doesn't correspond to that method.
        """
        return None

    # Equality, hashing and pickling

    @property
    def _display_name(self) -> str:
        return type(self).__name__

    def _fields(self) -> dict[str, object]:
        """Return the constructor's arguments by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.init}

    def _key(self) -> tuple[object, ...]:
        return tuple(map(_comparable, self._fields().values()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Codec):
            return NotImplemented
        return type(self) is type(other) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash((self._display_name, self._key()))

    def __repr__(self) -> str:
        fields = self._fields()
        shown = (
            f"{field.name}={fields[field.name]!r}"
            for field in dataclasses.fields(self)
            if field.init and not (field.default is None and fields[field.name] is None)
        )
        return f"{self._display_name}({', '.join(shown)})"

    def __dask_tokenize__(self) -> tuple[str, str]:
        # A spawned worker imports the main script as `__mp_main__`, but must give the same token.
        return type(self).__module__.replace("__mp_main__", "__main__"), repr(self)

    def __getstate__(self) -> dict[str, object]:
        return {name: thaw(value) for name, value in self._fields().items()}

    def __setstate__(self, state: dict[str, object]) -> None:
        type(self).__init__(self, **state)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise dataclasses.FrozenInstanceError(f"cannot set {name!r}: use dataclasses.replace on a codec")

    def __delattr__(self, name: str) -> NoReturn:
        raise dataclasses.FrozenInstanceError(f"cannot delete {name!r} from a codec")


def _with_current_names(traits: dict[str, object]) -> dict[str, object]:
    return {_RENAMED_TRAITS.get(name, name): value for name, value in traits.items()}


def _replace_traits(traits: Traits, changes: Mapping[str, Any]) -> Traits:
    # This function exists for the type checker, which would refuse keyword arguments of type `object`.
    return dataclasses.replace(traits, **changes)


def _traits_to_reset(cls: type, codec_name: str | None) -> dict[str, object]:
    """Return new values for the traits that a subclass must not inherit."""
    reset: dict[str, object] = {}
    if codec_name is not None:  # A new name means a new stored format.
        reset = {name: getattr(Traits, name) for name in _FORMAT_TRAITS} | {"stored_as": codec_name}
    if "encode_chunk" in vars(cls) and not registry.is_built_in(cls):
        reset["overhead"] = None  # A user's encoder may add a different number of bytes than its parent's.
    return reset


def _reset_inherited_factories(cls: type) -> None:
    """Reset the hooks that construct a codec, if a subclass inherits them from a parent with a `codec_name`.

    The parent cannot know which arguments the subclass needs.
    """
    named_parents = [parent for parent in cls.__mro__[1:] if "codec_name" in vars(parent)]
    for hook in "propose", "refinements", "from_netcdf":
        defined_in = next(base for base in cls.__mro__ if hook in vars(base))
        if any(issubclass(parent, defined_in) for parent in named_parents):
            setattr(cls, hook, vars(Codec)[hook])


def _has_stored_name(cls: type[Codec], name: str) -> bool:
    """Say whether a name or an id in metadata refers to this class. A prefix `numcodecs.` is ignored."""
    traits = cls._traits
    own_names = getattr(cls, "codec_name", None), traits.stored_as, traits.format_2_id, *traits.also_read_as
    return name.removeprefix("numcodecs.") in [own.removeprefix("numcodecs.") for own in own_names if own]


def _build_tolerantly(build: Callable[..., T], config: JSONObject, optional: Iterable[str]) -> T:
    """Call a constructor with `config`, leaving out any of the `optional` settings that it refuses."""
    with suppress(ConfigError):
        return build(**config)
    accepted = {name: value for name, value in config.items() if name not in optional}
    for name in optional:
        if name in config:
            with suppress(ConfigError):
                build(**accepted | {name: config[name]})
                accepted[name] = config[name]
    return build(**accepted)


def _comparable(value: object) -> object:
    """Replace NaN, at any depth, with a marker that equals itself."""
    if isinstance(value, dict | tuple):
        return tuple(map(_comparable, value.items() if isinstance(value, dict) else value))
    is_nan = isinstance(value, float) and value != value
    return (float, "nan") if is_nan else value


def _freeze_arguments(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a dataclass's `__init__` so that every field holds an immutable value."""

    @functools.wraps(init)
    def __init__(self: Codec, /, *args: object, **kwargs: object) -> None:
        init(self, *map(freeze, args), **{name: freeze(value) for name, value in kwargs.items()})
        # Freeze again, for the defaults and for whatever `__post_init__` has set.
        for name, value in self._fields().items():
            object.__setattr__(self, name, freeze(value))

    return __init__
