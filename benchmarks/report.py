"""The table and the chart, made from a run's JSON."""

import re
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

DOCS = Path(__file__).parent.parent / "docs"
_HEADLINE = {
    "Plain": "Plain attention",
    "Transposed mask": "Attention, transposed mask",
    "Dropout 0.1": "Attention with dropout",
    "ce,deba->dcba": "Contraction ce,deba->dcba",
    "Product of 2048² matrices": "Plain matrix product",
    "Triangle attention": "Triangle attention",
    "Boltz's Pairformer layer": "Boltz's Pairformer layer",
    "1024 components, longest 200, weights 64 × 64": "Ragged product, 64 × 64 weights",
    "Gaussian product, 20,000² in 3 dimensions": "Gaussian kernel product",
}
"""The rows of the README's chart, and its names for them."""
_COLUMNS = [
    "Row",
    "Pass",
    "Ours",
    "Fastest peer",
    "Speed-up",
    "Efficiency",
    "Layout tax",
    "Peak MB, ours / peer's",
    "Also",
]


def _duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 0}f} ms"


def _cells(figures: dict[str, Any]) -> list[str]:
    notes = [f"{ratio:.1f}× {how}" for how, ratio in figures["peer_speedups"].items()]
    if figures["against_limit"]:
        notes.append(f"{figures['against_limit']:.2f} of our plain time")
    if figures["speedup"] < 1:
        notes.append(f"{_duration(figures['overhead'])} more")
    notes += [f"**misses {target}**" for target in figures["missed"]]
    return [
        figures["row"],
        "with backward" if figures["backward"] else "forward",
        _duration(figures["seconds"]),
        f"{_duration(figures['peer_seconds'])}, {figures['peer']}",
        f"{figures['speedup']:.2f}×",
        f"{figures['efficiency']:.2f}",
        f"{figures['layout_tax']:.2f}" if figures["layout_tax"] else "",
        f"{figures['peak_bytes'] / 1e6:.0f} / {figures['peer_peak_bytes'] / 1e6:.0f}",
        "; ".join(notes),
    ]


def _means(rows: list[dict[str, Any]]) -> list[str]:
    if not rows:
        return []
    speedup, efficiency = geometric_mean(x["speedup"] for x in rows), mean(x["efficiency"] for x in rows)
    return [
        f"Over the first {len(rows)} rows, the speed-up's geometric mean is {speedup:.2f}×,",
        f"and the mean efficiency {efficiency:.2f}.",
    ]


def _table(rows: list[dict[str, Any]]) -> list[str]:
    lines = [f"| {' | '.join(cells)} |" for cells in (_COLUMNS, ["---"] * len(_COLUMNS), *map(_cells, rows))]
    return [*lines, "", *_means([figures for figures in rows if figures["averaged"]])]


def _summary(rows: list[dict[str, Any]]) -> list[str]:
    speedups = sorted(figures["speedup"] for figures in rows)
    return [
        f"Over {len(rows)} cases, the speed-up's geometric mean is {geometric_mean(speedups):.2f}×.",
        f"It runs from {speedups[0]:.2f}× to {speedups[-1]:.1f}×, with {sum(x < 0.95 for x in speedups)} under 0.95×.",
    ]


def _growth(figures: dict[str, Any]) -> str:
    row = f'"{figures["row"]}", {"with backward" if figures["backward"] else "forward"},'
    took = f"{figures['time']:.1f}× the time: {_duration(figures['seconds'])}"
    return f"At {figures['work']:.1f}× the work, {row} takes {took}."


def _first_call(times: dict[str, list[float]] | None) -> list[str]:
    if times is None:
        return []
    empty, warm = ([_duration(seconds) for seconds in times[cache]] for cache in ("empty", "warm"))
    return [
        f"A new process's first call, forward and with backward, takes {empty[0]} and {empty[1]} with an empty cache,",
        f"and {warm[0]} and {warm[1]} with a warm one. Importing anystride took {warm[2]}.",
    ]


def markdown(results: dict[str, Any]) -> str:
    """One section for each family."""
    lines = []
    for family, run in results.items():
        machine = run["machine"]
        lines += [
            f"## {family.replace('_', ' ').capitalize()}",
            "",
            f"{machine['processor']}, {machine['threads']} threads, `{machine['target']}`, PyTorch {machine['torch']}.",
            f"Ceilings: {machine['peak'] / 1e9:.0f} GFLOP/s in float32, and {machine['bandwidth'] / 1e9:.0f} GB/s.",
            "",
            *(_summary if run.get("summarised") else _table)(run["rows"]),
            *_first_call(run["first_call"]),
            *map(_growth, run["tenfold"]),
            "",
        ]
    return "\n".join(lines)


def record(results: dict[str, Any]) -> None:
    """Put the tables in the docs, without their targets, and draw the README's chart."""
    results = {name: run | {"rows": [x | {"missed": []} for x in run["rows"]]} for name, run in results.items()}
    page = DOCS / "benchmarks.md"
    measured = re.compile(r"(?<=<!-- measured -->\n).*(?=<!-- end -->)", re.DOTALL)
    page.write_text(measured.sub(lambda _: markdown(results), page.read_text("utf-8")), "utf-8")
    rows = [figures for run in results.values() for figures in run["rows"]]
    _chart([x | {"row": _HEADLINE[x["row"]]} for x in rows if x["row"] in _HEADLINE], DOCS / "speedups.svg")


def _chart(rows: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.figure

    names = list(dict.fromkeys(figures["row"] for figures in rows))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "anystride"}):
        figure = matplotlib.figure.Figure(figsize=(8, 1 + 0.36 * len(names)), layout="constrained")
        axes = figure.subplots()
        for backward, label, shift in ((False, "forward", -0.2), (True, "with backward", 0.2)):
            chosen = [figures for figures in rows if figures["backward"] == backward]
            places = [names.index(figures["row"]) + shift for figures in chosen]
            axes.bar_label(axes.barh(places, [x["speedup"] for x in chosen], 0.4, label=label), fmt="%.1f×", padding=3)
        axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
        axes.set_yticks(range(len(names)), names)
        axes.invert_yaxis()
        axes.set_xlabel("Speed-up over the fastest peer")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(frameon=False, loc="outside upper right", ncols=2)
        figure.savefig(path, metadata={"Date": None})
