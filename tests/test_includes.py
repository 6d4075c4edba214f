"""Includes point one way, as the table of layers in docs/architecture.md says."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "src"


def documented_layers():
    """Each folder of src/, with those that it may include directly or through others."""
    section = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)/` \|.*\|(.*)\|$", section, re.M)
    direct = {folder: set(re.findall(r"`(\w+)", below)) for folder, below in rows}
    reachable: dict[str, set[str]] = {}
    for folder in TopologicalSorter(direct).static_order():  # which refuses a cycle
        reachable[folder] = {folder}.union(*(reachable[below] for below in direct[folder]))
    return reachable


def test_every_folder_has_its_layer():
    assert set(documented_layers()) == {path.name for path in SOURCE.iterdir() if path.is_dir()}


def test_includes_point_down():
    layers = documented_layers()
    includes = [
        (path.relative_to(SOURCE), included)
        for path in SOURCE.rglob("*")
        if path.suffix in {".h", ".cc", ".cu", ".cuh"}
        for included in re.findall(r'^#\s*include ["<]([\w.]+)/', path.read_text(), re.M)
        if included in layers or included == ".."
    ]
    assert len(includes) > 100
    assert [(path, to) for path, to in includes if to not in layers[path.parts[0]]] == []


def test_no_header_leads_back_to_itself():
    graph = {
        str(path.relative_to(SOURCE)): re.findall(r'^#include "(.*)"', path.read_text(), re.M)
        for path in SOURCE.rglob("*")
        if path.suffix in {".h", ".cuh"}
    }
    assert len(list(TopologicalSorter(graph).static_order())) > 100  # it refuses a cycle
