"""OME-Zarr, whose version 0.4 is for format 2 and 0.5 for format 3."""

import copy
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from codecjar.stores.location import join
from codecjar.tools.dataset.cf import get_attributes
from codecjar.tools.dataset.hierarchy import Node

_VERSIONED = "multiscales", "image-label", "plate", "well", "omero"
"""In 0.4 each of these has a version. In 0.5 there is one for all."""
_KEYS = (*_VERSIONED, "labels", "series", "bioformats2raw.layout")

PYRAMID_LEVEL_KEY = "codecjar_is_ome_level"
"""Marks, in a node's document, an array that is one resolution of an image."""


def translate_metadata(nodes: Sequence[Node], zarr_format: int) -> list[Node]:
    """Return the nodes with the attributes that a format wants, and with their images' axes named."""
    groups = [node for node in nodes if not node.is_array]
    old_format = nodes[0].document["zarr_format"]
    if not any(_is_ome(get_attributes(node), old_format) for node in groups):
        return list(nodes)
    axes = {path: names for node in groups for path, names in _axes(node).items()}
    found = []
    for node in nodes:
        if node.is_array and len(axes.get(node.path, ())) == len(node.document.get("shape", ())) > 0:
            changes = {"dimension_names": axes[node.path], PYRAMID_LEVEL_KEY: {"must_understand": False}}
        elif not node.is_array and zarr_format != old_format:
            changes = {
                "attributes": (_nested if zarr_format == 3 else _flat)(copy.deepcopy(get_attributes(node)))
            }
        else:
            changes = {}
        found.append(replace(node, document=node.document | changes))
    return found


def drop_absent_members(nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes without mention of the levels and labels that aren't among them, which is invalid."""
    paths, found = {node.path for node in nodes}, []
    for node in nodes:
        attributes = copy.deepcopy(get_attributes(node))
        ome = attributes.get("ome", attributes)
        with suppress(KeyError, TypeError, AttributeError):
            for image in ome["multiscales"]:
                levels = image["datasets"]
                image["datasets"] = [
                    each for each in levels if join(node.path, each["path"].strip("/")) in paths
                ]
            ome["multiscales"] = [image for image in ome["multiscales"] if image["datasets"]]
            if not ome["multiscales"]:
                del ome["multiscales"]
        if posixpath.basename(node.path) == "labels":
            with suppress(KeyError, TypeError):
                ome["labels"] = [name for name in ome["labels"] if join(node.path, name) in paths]
        if ome == {"version": "0.5"}:
            attributes.pop("ome", None)
        found.append(
            node if node.is_array else replace(node, document=node.document | {"attributes": attributes})
        )
    return found


def _is_ome(attributes: dict[str, Any], zarr_format: int) -> bool:
    if zarr_format == 3:
        return isinstance(attributes.get("ome"), dict) and attributes["ome"].get("version") == "0.5"
    parts = _parts(attributes)
    return any(
        part.get("version", "0.4" if {"axes", "wells", "images"} & set(part) else None) == "0.4"
        for part in parts
    )


def _parts(attributes: dict[str, Any]) -> list[dict[str, Any]]:
    values = [attributes.get(name) for name in _VERSIONED]
    return [
        part
        for value in values
        for part in (value if isinstance(value, list) else [value])
        if isinstance(part, dict)
    ]


def _axes(group: Node) -> dict[str, list[str]]:
    attributes, found = get_attributes(group), dict[str, list[str]]()
    with suppress(KeyError, TypeError):
        for image in attributes.get("ome", attributes)["multiscales"]:
            names = [axis["name"] for axis in image["axes"]]
            found |= {join(group.path, level["path"].strip("/")): names for level in image["datasets"]}
    return found


def _nested(attributes: dict[str, Any]) -> dict[str, Any]:
    for part in _parts(attributes):
        part.pop("version", None)
    ome = {name: attributes.pop(name) for name in _KEYS if name in attributes}
    return attributes | {"ome": {"version": "0.5", **ome}} if ome else attributes


def _flat(attributes: dict[str, Any]) -> dict[str, Any]:
    if not _is_ome(attributes, 3):
        return attributes
    ome: dict[str, Any] = attributes.pop("ome")
    del ome["version"]
    for part in _parts(ome):
        part["version"] = "0.4"
    return attributes | ome
