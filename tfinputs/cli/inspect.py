"""Usage: tfinputs inspect TARGET [--json | --config] [--all]

Shows how many examples there are, each feature's shape and dtype, the metadata, how the data is
stored, and the call that reads it. For HDF5 that call is a guess at the layout, and every node is
listed with its attributes. Like groups and files share a line, unless --all is given.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tfinputs.cli import calls, output, starter, target
from tfinputs.cli.flags import JSON, Flag, Values
from tfinputs.config.loading import Config
from tfinputs.errors import ConfigError, DamageError, Error
from tfinputs.sources import layouts
from tfinputs.sources.base import Source
from tfinputs.sources.sequential import needs_download, sequential_parts
from tfinputs.spec import dtype_name

_MOST_NODES = 5000
_NODES_OF_EACH = 200  # Of the further files that are looked into.
_FOLDED_FROM = 5  # Nodes whose names differ only in their numbers.
_MOST_FILES = 3
_MOST_CHARACTERS = 600  # Of one value.
_MOST_BYTES_COUNTED = 2**30  # Streamed or compressed data is counted only by reading all of it.
_SIZES = ("bytes", "memory", "disk")

FLAGS = [
    *target.FLAGS,
    Flag("config", "bool", "Print a config for this data, to start from.", False),
    Flag("all", "bool", "Leave nothing out, however long it is or takes.", False),
    JSON,
]


def run(flags: Values, arguments: Sequence[str]) -> int:
    if flags.config and (flags.json or target.is_config(arguments)):
        raise ConfigError("--config prints TOML for data. Give it a data path, and no --json.")
    pipeline = target.from_flags(flags, arguments)
    if flags.config:
        found, doubts = calls.suggest(pipeline), list[str]()
        if found and found.arguments.keys() - {"features"}:
            pipeline, doubts = target.resolve(arguments, found.arguments, flags.set), found.doubts
        output.show(starter.config_for(pipeline, doubts))
        return 0
    report = _report(pipeline, flags.all)
    if flags.json:
        output.show_json(report)
    else:
        output.show("\n\n".join(_sections(output.jsonable(report), flags.all)))
    return 0


def _report(pipeline: Config, everything: bool) -> dict[str, Any]:
    report: dict[str, Any] = {"version": 1, "source": None, "examples": None, "features": {}}
    most = None if everything else _MOST_NODES
    if found := calls.suggest(pipeline):
        report["call"] = {"code": found.code, "doubts": found.doubts}
    try:
        source = pipeline.source
    except Error as error:
        call = pipeline.source_call
        # HDF5 is described even where it makes no source.
        is_hdf5 = call and call.factory.__name__ == "HDF5" and list(call.arguments) == ["paths"]
        if not (call and is_hdf5) or isinstance(error, DamageError):
            raise
        return {**report, "problem": str(error), **_trees(call.arguments["paths"], most)}
    layout = source.storage_layout()
    report.update(source=str(source), examples=_count(source, everything), layout=layout)
    for name, feature in source.spec.items():
        report["features"][name] = {"shape": feature.shape, "dtype": dtype_name(feature.dtype)}
    if layout.get("format") == "HDF5":
        report |= _trees(layout["files"], most)
    # Listing an HDF5 source's metadata would walk the whole file again; the tree has it all.
    is_listed = "tree" in report and not isinstance(source.metadata, dict)
    report["metadata"] = dict(report["tree"]["metadata"] if is_listed else source.metadata)
    if is_listed and isinstance(names := source.metadata.get("class_names"), Mapping):
        report["metadata"]["class_names"] = names
    try:
        if report["examples"] is not None:
            source.check_intact()
    except DamageError as error:
        report["problem"] = str(error)
    return report


def _trees(paths: Any, most: int | None) -> dict[str, Any]:
    """Returns the first HDF5 file's tree, and one line on the datasets of a few of the files."""
    from tfinputs.sources.hdf5 import description, guessing

    files, nodes = guessing.some_files(paths), list[dict[str, Any]]()
    name = os.path.commonprefix(files).rstrip("0123456789") + "*"  # noqa: RUF071
    for file in files if len(files) > 1 else ():
        with contextlib.suppress(Error):  # The source's own error says so.
            for node in description.describe(file, most=_NODES_OF_EACH)["nodes"]:
                inner = node["path"].lstrip("/")
                node.update(folded=name, inner=inner, attributes={})
                nodes.append(node if inner else {**node, "kind": "file"})
    alike = {"files_alike": next(_folded_lines(nodes, str)).strip()} if nodes else {}
    return {"tree": description.describe(files[0], most=most), **alike}


def _count(source: Source, everything: bool) -> int | None:
    parts = None if everything else sequential_parts(source)
    if (
        parts
        and (parts.compressed or needs_download(source))
        and not parts.declared
        and sum(parts.sizes) > _MOST_BYTES_COUNTED
    ):
        return None
    return len(source)


def _sections(report: dict[str, Any], everything: bool) -> Iterator[str]:
    def text(value: Any) -> str:
        whole = re.sub(r" *\r?\n\s*", " ", _as_text(value))
        is_long = len(whole) > _MOST_CHARACTERS and not everything
        count = f"{len(value):,} in all; " if isinstance(value, (list, dict)) else ""
        return f"{whole[:_MOST_CHARACTERS]}... ({count}--all shows it)" if is_long else whole

    layout, tree = dict(report.get("layout", {})), report.get("tree", {})
    notes = dict.fromkeys([*layout.pop("notes", []), *tree.get("notes", [])])
    if report["source"] is None:
        yield output.printable(f"This makes no source as it stands: {report['problem']}")
    else:
        count = report["examples"]
        counted = (
            "not counted (--all reads it to count)" if count is None else f"{count:,} examples"
        )
        yield f"{output.printable(report['source'])}: {counted}"
        rows = [(n, _shape(f["shape"]), f["dtype"]) for n, f in report["features"].items()]
        yield f"Features\n{output.table(rows)}"
        if "problem" in report:
            notes[report["problem"]] = None
    if call := report.get("call"):
        lines = [f"source = {call['code']}", *(f"# {doubt}" for doubt in call["doubts"])]
        yield f"Read it with\n{output.table((line,) for line in lines)}"
    if datasets := layout.pop("datasets", None):
        yield f"Read plan\n{output.table(_plan_rows(datasets))}"
    if layout:
        yield f"Storage\n{output.table(_layout_rows(layout, everything))}"
    listed = tree.get("metadata", {})
    if rest := {k: v for k, v in report.get("metadata", {}).items() if listed.get(k) != v}:
        entries = ((key, text(value)) for key, value in _leaves(rest))
        yield f"Metadata\n{output.table(entries)}"
    if "files_alike" in report:
        yield f"Files that were looked into\n  {report['files_alike']}"
    if tree:
        lines = [f"Contents of {output.printable(tree['path'])}"]
        for nodes in [[node] for node in tree["nodes"]] if everything else _folded(tree["nodes"]):
            lines += _node_lines(nodes[0], text) if len(nodes) == 1 else _folded_lines(nodes, text)
        if not tree["complete"]:
            lines.append(f"  ... only {_MOST_NODES:,} nodes are listed; --all lists every one")
        yield "\n".join(lines)
    if notes:
        yield f"Notes\n{output.table((note,) for note in notes)}"


def _node_lines(node: Mapping[str, Any], text: Callable[[Any], str]) -> Iterator[str]:
    yield output.table([(node["path"], _about(node, text))])
    if attributes := node["attributes"].items():
        yield output.table(((f"@{k}", text(v)) for k, v in attributes), indent=6)


def _folded(nodes: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Returns each node by itself, except that like siblings and all below them come together.

    Those get "folded", a pattern for the siblings, and "inner", their own path below that.
    """
    siblings = collections.defaultdict(list)
    for node in nodes:
        parent, slash, name = node["path"].rpartition("/")
        siblings[parent + slash + layouts.pattern(name)].append(node["path"])
    datasets = (node["path"] for node in nodes if node["kind"] == "dataset")
    patterns = {
        path: pattern
        for pattern, members in [*layouts.like_groups(datasets).items(), *siblings.items()]
        if len(members) >= _FOLDED_FROM
        for path in members
    }
    folded = collections.defaultdict(list)
    for node in nodes:
        above = itertools.accumulate(node["path"].split("/"), "{}/{}".format)
        if (top := next((path for path in above if path in patterns), None)) is None:
            folded[node["path"], False].append(node)
        else:
            inner = node["path"][len(top) + 1 :]
            folded[patterns[top], True].append({**node, "folded": patterns[top], "inner": inner})
    return list(folded.values())


def _folded_lines(nodes: list[dict[str, Any]], text: Callable[[Any], str]) -> Iterator[str]:
    """Yields a line such as `demo_* (60 groups): actions float64 (30..69, 7)`, and attributes."""
    tops = [node for node in nodes if not node["inner"]]
    names = collections.Counter(node["inner"] for node in nodes)
    # Numbered names inside, such as frames, are folded too, unless they are only a few cameras.
    alike = collections.Counter(map(layouts.pattern, names))
    kinds, attributes = collections.defaultdict(list), collections.defaultdict(list)
    for node in nodes:
        pattern = layouts.pattern(node["inner"])
        name = pattern if alike[pattern] >= _FOLDED_FROM else node["inner"]
        if node["kind"] not in ("group", "file"):
            shape = node.get("shape") or ()
            kinds[name, node.get("dtype") or node["kind"], len(shape)].append(shape)
        for key, value in node["attributes"].items():
            attributes[f"{name}/@{key}".lstrip("/")].append(value)
    parts = []
    for (name, dtype, rank), shapes in kinds.items():
        sizes = [
            f"{min(axis)}" + f"..{max(axis)}" * (min(axis) < max(axis))
            for axis in zip(*shapes, strict=True)
        ]
        some = f" in {len(shapes):,}" * (len(shapes) < len(tops))
        parts.append(f"{name} {dtype} ({', '.join(sizes)}{',' * (rank == 1)}){some}".lstrip())
    count = f"{len(tops):,} {tops[0]['kind']}s"
    yield output.table([(f"{tops[0]['folded']} ({count}){':' * bool(parts)} {'; '.join(parts)}",)])
    rows = [
        (key, text(values[0]) + " and others" * any(value != values[0] for value in values))
        for key, values in attributes.items()
    ]
    if rows:
        yield output.table(rows, indent=6)


def _leaves(metadata: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in metadata.items():
        if isinstance(value, dict):
            yield from ((f"{key}/{inner}", item) for inner, item in _leaves(value))
        elif value not in (None, "", []):
            yield key, value


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(repr(v) if isinstance(v, str) else _as_text(v) for v in value)}]"
    return f"{value:.7g}" if isinstance(value, float) and not value.is_integer() else str(value)


def _shape(sizes: Sequence[int | None] | None) -> str:
    return "empty" if sizes is None else str(tuple(sizes))


def _plan_rows(datasets: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    alike = collections.defaultdict(list)
    for dataset in datasets:
        alike[dataset["dataset"], dataset["how"]].append(dataset)
    for (name, how), these in alike.items():
        sums = {key: sum(dataset.get(key, 0) for dataset in these) for key in _SIZES[1:]}
        costs = [f"{output.size(size)} of {key}" for key, size in sums.items() if size]
        yield name, f"{how} ({', '.join(costs) or 'keeps nothing'})"


def _layout_rows(layout: Mapping[str, Any], everything: bool) -> Iterator[tuple[str, str]]:
    for key, value in layout.items():
        if key == "files":
            listed = value if everything else value[:_MOST_FILES]
            yield from (("" if place else key, file) for place, file in enumerate(listed))
            if len(value) > len(listed):
                yield "", f"and {len(value) - len(listed):,} more"
        elif key in _SIZES and value is not None:
            yield key, output.size(value)
        else:
            yield key, _as_text(value)


def _about(node: Mapping[str, Any], text: Callable[[Any], str]) -> str:
    words = [node["kind"]]
    if "value" in node:
        words = [f"{node['dtype']} = {text(node['value'])}"]
    elif node["kind"] == "dataset":
        storage = f"chunks {_shape(node['chunks'])}" if node["chunks"] else node["storage"]
        words = [f"{node['dtype']} {_shape(node['shape'])}", str(storage), *node["filters"]]
    words += [f"link to {node['link']}"] if "link" in node else []
    words += [f"the same as {node['same_as']}"] if "same_as" in node else []
    return ", ".join(words)
