"""`Codec`: what every codec declares, and what makes it an immutable, picklable value."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NoReturn, Self, TypeVar, dataclass_transform

import numcodecs

from codecjar.core import registry
from codecjar.core.params import freeze, thaw
from codecjar.core.traits import Goal, Traits, Validation
from codecjar.errors import ConfigError
from codecjar.spec import Array, ArraySpec

T = TypeVar("T")

_TRAITS = [field.name for field in dataclasses.fields(Traits)]
_RENAMED_TRAITS = {"cell_by_cell": "elementwise"}
"""The names that traits had in codecjar 0.2.0 still work."""
_IDENTITY = "also_read_as", "format_2_id", "hdf5_argument", "readers"


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Codec:
    """The base of all codecs. To write one, subclass one of its three roles.

    A subclass becomes a frozen dataclass of its annotated fields. With `codec_name=` in its class
    statement it is also registered under that name, here and with zarr. Further keywords there declare
    facts about it, such as `finds_damage=True`.
    """

    __module__ = "codecjar"
    __dataclass_fields__: ClassVar[dict[str, Any]]

    codec_name: ClassVar[str]
    _traits: ClassVar[Traits] = Traits()
    _validation: ClassVar[Validation | None] = None

    def __init_subclass__(cls, *, codec_name: str | None = None, **keywords: Any) -> None:
        keywords = _with_current_names(keywords)
        declared = {name: keywords.pop(name) for name in _TRAITS if name in keywords}
        super().__init_subclass__(**keywords)
        if "<locals>" in cls.__qualname__:
            raise ConfigError(
                f"{cls.__qualname__} is defined inside a function, where pickle cannot find it by name: "
                "move the class to the top level of a module"
            )
        if codec_name is not None and (not isinstance(codec_name, str) or not codec_name):
            raise ConfigError(f"{cls.__name__}: codec_name must be a non-empty string, not {codec_name!r}")
        if "__dataclass_fields__" not in vars(cls):  # or else `@dataclass(slots=True)` is copying a class
            dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
            # The base's pair serves instead, which leaves a user free to apply `@dataclass` as well.
            del cls.__setattr__, cls.__delattr__
            cls.__init__ = _freezing_arguments(cls.__init__)  # type: ignore[method-assign]
            cls._traits = dataclasses.replace(cls._traits, **_not_inherited(cls, codec_name) | declared)
            if codec_name is not None:
                cls.codec_name = codec_name
            _drop_inherited_proposals(cls)
        if registry.is_built_in(cls):
            cls.__module__ = "codecjar"
        if "codec_name" in vars(cls) and cls._traits.stored_as is not None:
            registry.register(cls)

    def declare(self, **traits: Any) -> None:
        """In `__post_init__`, declare the facts that depend on the fields, as the class statement would."""
        vars(self)["_traits"] = dataclasses.replace(self._traits, **_with_current_names(traits))

    def declaring(self, **traits: Any) -> Self:
        """In `resolve`, return an equal codec with the facts that depend on the data."""
        traits = _with_current_names(traits)
        if all(getattr(self._traits, name) == value for name, value in traits.items()):
            return self
        return self._equal_codec_with(_traits=dataclasses.replace(self._traits, **traits))

    def _with_validation(self, validation: Validation | None) -> Self:
        return self if validation == self._validation else self._equal_codec_with(_validation=validation)

    def _equal_codec_with(self, **attributes: Any) -> Self:
        """Return a copy with other values for attributes that aren't fields, and so don't affect equality."""
        twin = copy.copy(self)
        vars(twin).update(vars(self), _plans={}, **attributes)
        return twin

    @classmethod
    def load_libraries(cls) -> None:
        """Import all that coding will need. The engine calls this when it opens an array."""
        cls._traits.import_library()

    # What it does to an array

    def resolve(self, spec: ArraySpec) -> Self:
        """Return this codec with the fields that it infers filled in from `spec`. Never refuses."""
        return self

    def error_bound(self, data: Array, spec: ArraySpec) -> float | Array:
        """Return the most that a value of `data` changes: a number, or an array that broadcasts against it.

        The default is 0: exact. With any other bound, NaN, infinities, the fill value and the array's marks
        for missing data still come back exactly, or the write raises.
        """
        return 0

    def lossless_twin(self) -> Self | None:
        """Return an exact codec whose chunks this one decodes, for values that must not change (again)."""
        return None

    def working_memory(self, spec: ArraySpec, *, encoding: bool) -> int:
        """Return about the most bytes needed to encode or decode a chunk, besides input and output."""
        return 0

    def adapted_to(self, spec: ArraySpec) -> Self | None:
        """Return what to use on one of many arrays that share a list of codecs, or `None` to skip it."""
        return self

    @classmethod
    def propose(cls, goal: Goal) -> "Iterable[Self | Sequence[Codec]]":
        """Yield the configurations that `suggest` should try: each alone, or a list that works together."""
        return ()

    @classmethod
    def refinements(cls, goal: Goal) -> Iterable[Self]:
        """Yield exact filters that `suggest` may add last, one after another, for as long as they help."""
        return ()

    # What it refuses

    def check_spec(self, spec: ArraySpec) -> None:
        """Raise `ConfigError` if this codec cannot encode arrays of `spec.dtype`."""

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `ConfigError` for the shape of a chunk. Under zarr's own pipeline only encoding learns it."""

    def check_fill_value(self, spec: ArraySpec) -> None:
        """Raise `ConfigError` for a fill value that would not come back. Existing arrays are spared this."""

    def check_stored(self, spec: ArraySpec, zarr_format: int) -> None:
        """Raise `ConfigError` if its readers could not read a new array of this format back."""

    # How it is stored

    def to_dict(self) -> dict[str, Any]:
        """Return zarr's format 3 metadata for this codec."""
        name = self._traits.stored_as or getattr(self, "codec_name", None)
        if name is None:
            raise ConfigError(
                f"{self._display_name} cannot be stored: add codec_name= to its class statement"
            )
        return {"name": name, "configuration": self.stored_config(3)}

    def to_numcodecs(self) -> Any:
        """Return the equivalent numcodecs codec, as zarr's format 2 needs. It has none of our guards."""
        if self._traits.format_2_id is None:
            raise ConfigError(f"{self._display_name} has no numcodecs equivalent: use zarr_format=3")
        if self._traits.extra is not None:
            self._traits.import_library()
        return self._build_numcodec({"id": self._traits.format_2_id, **self.stored_config(2)})

    def _build_numcodec(self, config: dict[str, Any]) -> Any:
        return numcodecs.get_codec(config)

    def stored_config(self, zarr_format: int) -> dict[str, Any]:
        """Return the configuration to store, as JSON values: by default the fields."""
        return {name: thaw(value) for name, value in self._fields().items()}

    def for_format(self, zarr_format: int, spec: ArraySpec | None = None) -> Self:
        """Return the codec to use in a new array of this format, if the formats store different fields.

        Format 2 also gives the spec that reaches the codec, in which a shape with a zero is unknown.
        """
        return self

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Build the codec from stored format 2 or 3 metadata, with odd values made legal."""
        if "id" in data:
            name, config = data["id"], {key: value for key, value in data.items() if key != "id"}
        else:
            name, config = data.get("name"), dict(data.get("configuration") or {})
            config.pop("id", None)
        traits = cls._traits
        names = getattr(cls, "codec_name", None), traits.stored_as, traits.format_2_id, *traits.also_read_as
        if str(name).removeprefix("numcodecs.") not in [n.removeprefix("numcodecs.") for n in names if n]:
            raise ConfigError(f"{cls.__name__} cannot be built from the metadata of {name!r}")
        ignored = registry.ignored_settings(cls)
        config = {key: value for key, value in thaw(freeze(config)).items() if key not in ignored}
        cls.normalise_stored_config(config)
        try:
            return _built_tolerantly(cls, config, traits.encoding_only)
        except TypeError as error:
            raise ConfigError(
                f"{cls.__name__} cannot take the stored parameters {config}: {error}"
            ) from error

    @classmethod
    def normalise_stored_config(cls, config: dict[str, Any]) -> None:
        """Rewrite a stored configuration in place, so that the constructor takes it."""

    def hdf5_options(self, spec: ArraySpec) -> dict[str, Any]:
        """With `hdf5_argument`, return its arguments for h5py's `create_dataset`, or none to be left out."""
        raise NotImplementedError

    @classmethod
    def from_netcdf(cls, name: str, level: int, encoding: Mapping[str, Any]) -> Self | None:
        """Return this codec if it stands for the compression that xarray reports under `name`."""
        return None

    # Being a value

    @property
    def _display_name(self) -> str:
        return type(self).__name__

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.init}

    def _key(self) -> tuple[Any, ...]:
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
        return type(self).__module__.replace("__mp_main__", "__main__"), repr(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: thaw(value) for name, value in self._fields().items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise dataclasses.FrozenInstanceError(f"cannot set {name!r}: use dataclasses.replace on a codec")

    def __delattr__(self, name: str) -> NoReturn:
        raise dataclasses.FrozenInstanceError(f"cannot delete {name!r} from a codec")


def _with_current_names(traits: dict[str, Any]) -> dict[str, Any]:
    return {_RENAMED_TRAITS.get(name, name): value for name, value in traits.items()}


def _not_inherited(cls: type, codec_name: str | None) -> dict[str, Any]:
    """Return the traits that a subclass starts afresh with: a new name means a new format."""
    fresh: dict[str, Any] = {}
    if codec_name is not None:
        fresh = {name: getattr(Traits, name) for name in _IDENTITY} | {"stored_as": codec_name}
    if "encode_chunk" in vars(cls) and not registry.is_built_in(cls):
        fresh["overhead"] = None
    return fresh


def _drop_inherited_proposals(cls: type) -> None:
    """Reset the hooks that construct a codec, as a named parent cannot know how to construct a subclass."""
    parents = [parent for parent in cls.__mro__[1:] if "codec_name" in vars(parent)]
    for hook in "propose", "refinements", "from_netcdf":
        defined_in = next(base for base in cls.__mro__ if hook in vars(base))
        if any(issubclass(parent, defined_in) for parent in parents):
            setattr(cls, hook, vars(Codec)[hook])


def _built_tolerantly(build: Callable[..., T], config: dict[str, Any], optional: Iterable[str]) -> T:
    """Call a constructor, leaving out those of the `optional` settings that it refuses."""
    with suppress(ConfigError):
        return build(**config)
    taken = {name: value for name, value in config.items() if name not in optional}
    for name in filter(config.__contains__, optional):
        with suppress(ConfigError):
            build(**taken | {name: config[name]})
            taken[name] = config[name]
    return build(**taken)


def _comparable(value: Any) -> Any:
    """Make NaN equal to itself, at any depth."""
    if isinstance(value, dict | tuple):
        return tuple(map(_comparable, value.items() if isinstance(value, dict) else value))
    return (float, "nan") if isinstance(value, float) and value != value else value


def _freezing_arguments(init: Any) -> Any:
    @functools.wraps(init)
    def __init__(self: Codec, /, *args: Any, **kwargs: Any) -> None:
        init(self, *map(freeze, args), **{name: freeze(value) for name, value in kwargs.items()})
        for name, value in self._fields().items():  # defaults, and whatever `__post_init__` set
            object.__setattr__(self, name, freeze(value))

    return __init__
