"""`Codec`: what makes every codec an immutable, picklable value."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn, Self, dataclass_transform

from codecjar.codecs import registry
from codecjar.codecs.params import freeze, thaw
from codecjar.errors import ConfigError
from codecjar.spec import ArraySpec


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Codec:
    """The base of all codecs. To write one, subclass one of its three roles.

    A subclass becomes a frozen dataclass of its annotated fields. With `codec_name=` in its class
    statement it is also registered under that name, here and with zarr.
    """

    __module__ = "codecjar"
    __dataclass_fields__: ClassVar[dict[str, Any]]

    codec_name: ClassVar[str]
    _in_specification: ClassVar[bool] = False

    def __init_subclass__(cls, *, codec_name: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "<locals>" in cls.__qualname__:
            raise ConfigError(
                f"{cls.__qualname__} is defined inside a function, where pickle cannot find it by name: "
                "move the class to the top level of a module"
            )
        if "__dataclass_fields__" in vars(cls):  # `@dataclass(slots=True)` has copied a finished class
            codec_name = vars(cls).get("codec_name")
        else:
            dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
            # The base's pair serves instead, which leaves a user free to apply `@dataclass` as well.
            del cls.__setattr__, cls.__delattr__
            cls.__init__ = _freezing_arguments(cls.__init__)  # type: ignore[method-assign]
        if registry.is_built_in(cls):
            cls.__module__ = "codecjar"
        if codec_name is not None:
            registry.register(codec_name, cls)
            cls.codec_name = codec_name

    def resolve(self, spec: ArraySpec) -> Self:
        """Return this codec with the fields that it infers filled in from `spec`. Never refuses."""
        return self

    def check_spec(self, spec: ArraySpec) -> None:
        """Raise `ConfigError` if this codec cannot encode arrays of `spec.dtype`."""

    def _check_fill(self, spec: ArraySpec) -> None:
        """Refuse a fill value that would not come back. Existing stores are spared this."""

    def _check_storable(self) -> None:
        """Refuse parameters with which stock zarr could not read a new array back."""

    def _check_format_3(self, spec: ArraySpec, *, sets_byte_order: bool) -> None:
        """Refuse what stock zarr could not read back from a new array of format 3.

        `sets_byte_order` says that the serializer's byte order will suit the filtered dtype, where zarr
        by itself goes by the array's.
        """

    def _for_format_3(self) -> Self:
        """Return the equivalent codec whose parameters are safe in format 3 metadata."""
        return self

    def _for_rewrite(self) -> Self:
        """Return the codec for a chunk with values that have been through this one: errors mustn't add up."""
        return self

    # Metadata

    def to_dict(self) -> dict[str, Any]:
        """Return zarr's format 3 metadata for this codec."""
        name = getattr(self, "codec_name", None)
        if name is None:
            raise ConfigError(f"{self._title} cannot be stored: add codec_name= to its class statement")
        if registry.is_built_in_name(name) and not self._in_specification:
            name = f"numcodecs.{name}"
        return {"name": name, "configuration": self._configuration()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Build the codec from stored format 2 or 3 metadata, with odd values made legal."""
        if "id" in data:
            name, config = data["id"], {key: value for key, value in data.items() if key != "id"}
        else:
            name, config = data.get("name"), dict(data.get("configuration") or {})
            config.pop("id", None)
        if str(name).removeprefix("numcodecs.") != getattr(cls, "codec_name", "").removeprefix("numcodecs."):
            raise ConfigError(f"{cls.__name__} cannot be built from the metadata of {name!r}")
        config = thaw(freeze(config))
        cls._legalise(config)
        try:
            return cls(**config)
        except TypeError as error:
            raise ConfigError(
                f"{cls.__name__} cannot take the stored parameters {config}: {error}"
            ) from error

    @classmethod
    def _legalise(cls, config: dict[str, Any]) -> None:
        """Rewrite a stored configuration in place, so that the constructor takes it."""

    def _configuration(self) -> dict[str, Any]:
        return {name: thaw(value) for name, value in self._fields().items()}

    def to_numcodecs(self) -> Any:
        """Return the equivalent numcodecs codec, as zarr's format 2 needs. It has none of our guards."""
        if not registry.is_built_in_name(getattr(self, "codec_name", None)):
            raise ConfigError(f"{self._title} has no numcodecs equivalent: use zarr_format=3")
        from numcodecs import get_codec

        return get_codec({"id": self.codec_name, **self._numcodecs_configuration()})

    def _numcodecs_configuration(self) -> dict[str, Any]:
        return self._configuration()

    def _require(self, name: str) -> None:
        if getattr(self, name) is None:
            raise ConfigError(
                f"{self._title} has not met an array yet, so its {name} is unknown: pass {name}=, "
                "or give zarr_kwargs the array as like=",
                codec=self._title,
            )

    # Being a value

    @property
    def _title(self) -> str:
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
        return hash((self._title, self._key()))

    def __repr__(self) -> str:
        fields = self._fields()
        shown = (
            f"{field.name}={fields[field.name]!r}"
            for field in dataclasses.fields(self)
            if field.init and not (field.default is None and fields[field.name] is None)
        )
        return f"{self._title}({', '.join(shown)})"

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
