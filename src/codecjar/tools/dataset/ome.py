"""Keep OME-Zarr metadata valid when a dataset changes its zarr format or loses some of its members.

OME-Zarr 0.4 goes with zarr format 2, and keeps its fields directly among a group's attributes. Version 0.5
goes with format 3, and nests them in the attribute "ome". An image is a group whose field "multiscales" lists
one array for each *level* (resolution) of its pyramid.
"""

import copy
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from codecjar.stores.location import join
from codecjar.tools.dataset.cf import get_attributes
from codecjar.tools.dataset.hierarchy import Node

_VERSIONED_FIELDS = "multiscales", "image-label", "plate", "well", "omero"
"""In 0.4 each of these fields states its own version. In 0.5 there is one version for all."""
_FIELDS = (*_VERSIONED_FIELDS, "labels", "series", "bioformats2raw.layout")

PYRAMID_LEVEL_KEY = "codecjar_is_ome_level"
"""The field that `translate_metadata` adds to `Node.document` for an array that is a level of an image."""


def translate_metadata(nodes: Sequence[Node], zarr_format: int) -> list[Node]:
    """Return the nodes with their OME-Zarr metadata in the version that goes with `zarr_format`.

    Each level of an image also gets the image's axes as its dimension names, and the field
    `PYRAMID_LEVEL_KEY`. A dataset that is not OME-Zarr is returned unchanged.
    """
    groups = [node for node in nodes if not node.is_array]
    old_format = nodes[0].document["zarr_format"]
    if not any(_is_ome(get_attributes(node), old_format) for node in groups):
        return list(nodes)
    axis_names = {path: names for node in groups for path, names in _get_axis_names(node).items()}
    convert = _to_version_0_5 if zarr_format == 3 else _to_version_0_4
    translated = []
    for node in nodes:
        changes: dict[str, object] = {}
        if node.is_array:
            names = axis_names.get(node.path, [])
            if len(names) == len(node.document.get("shape", ())) and names:
                changes = {"dimension_names": names, PYRAMID_LEVEL_KEY: {"must_understand": False}}
        elif zarr_format != old_format:
            changes = {"attributes": convert(copy.deepcopy(get_attributes(node)))}
        translated.append(replace(node, document=node.document | changes))
    return translated


def drop_absent_members(nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes with metadata that lists only the levels and label images that are among them.

    OME-Zarr is invalid if it lists a member that doesn't exist. Malformed metadata is tolerated.
    """
    paths = {node.path for node in nodes}
    result = []
    for node in nodes:
        attributes = copy.deepcopy(get_attributes(node))
        ome = attributes.get("ome", attributes)
        with suppress(KeyError, TypeError, AttributeError):
            for image in ome["multiscales"]:
                image["datasets"] = [
                    level for level in image["datasets"] if join(node.path, level["path"].strip("/")) in paths
                ]
            ome["multiscales"] = [image for image in ome["multiscales"] if image["datasets"]]
            if not ome["multiscales"]:
                del ome["multiscales"]
        if posixpath.basename(node.path) == "labels":
            with suppress(KeyError, TypeError):
                ome["labels"] = [name for name in ome["labels"] if join(node.path, name) in paths]
        if ome == {"version": "0.5"}:  # nothing is left to describe
            attributes.pop("ome", None)
        result.append(
            node if node.is_array else replace(node, document=node.document | {"attributes": attributes})
        )
    return result


def _is_ome(attributes: Mapping[str, object], zarr_format: int) -> bool:
    """Say whether a group's attributes hold the version of OME-Zarr that goes with its zarr format."""
    if zarr_format == 3:
        ome = attributes.get("ome")
        return isinstance(ome, dict) and ome.get("version") == "0.5"
    return any(map(_is_version_0_4, _get_versioned_objects(attributes)))


def _is_version_0_4(part: Mapping[str, object]) -> bool:
    if "version" in part:
        return part["version"] == "0.4"
    # The version is optional, so look for a field of an image, a plate or a well.
    return any(name in part for name in ("axes", "wells", "images"))


def _get_versioned_objects(attributes: Mapping[str, object]) -> list[dict[str, object]]:
    """Return the JSON objects that state their own version in 0.4. "multiscales" is a list of them."""
    parts = []
    for name in _VERSIONED_FIELDS:
        value = attributes.get(name)
        items = value if isinstance(value, list) else [value]
        parts += [item for item in items if isinstance(item, dict)]
    return parts


def _get_axis_names(group: Node) -> dict[str, list[str]]:
    """Return the axis names of each level that a group's metadata lists, by the level's path."""
    attributes = get_attributes(group)
    axis_names: dict[str, list[str]] = {}
    with suppress(KeyError, TypeError, AttributeError):  # Malformed metadata names no axes.
        for image in attributes.get("ome", attributes)["multiscales"]:
            names = [axis["name"] for axis in image["axes"]]
            axis_names |= {join(group.path, level["path"].strip("/")): names for level in image["datasets"]}
    return axis_names


def _to_version_0_5(attributes: dict[str, object]) -> dict[str, object]:
    """Move a group's OME-Zarr fields into the attribute "ome". This modifies its argument."""
    for part in _get_versioned_objects(attributes):
        part.pop("version", None)
    ome = {name: attributes.pop(name) for name in _FIELDS if name in attributes}
    if not ome:
        return attributes
    return attributes | {"ome": {"version": "0.5", **ome}}


def _to_version_0_4(attributes: dict[str, object]) -> dict[str, object]:
    """Move a group's OME-Zarr fields out of the attribute "ome". This modifies its argument."""
    ome = attributes.get("ome")
    if not isinstance(ome, dict) or not _is_ome(attributes, zarr_format=3):
        return attributes
    del attributes["ome"]
    del ome["version"]
    for part in _get_versioned_objects(ome):
        part["version"] = "0.4"
    return attributes | ome
