"""Draws recall against throughput: a panel for each data set, a line for each system."""

from pathlib import Path

from bench.sweep import Point

Curves = dict[str, list[Point]]

TICKS = (0.9, 0.95, 0.98, 0.99)
STYLES = {
    "batchivf": ("#0b5cad", "o-"),
    "batchivf, real[] in": ("#0b5cad", "o:"),
    "FAISS": ("#d55e00", "s-"),
    "FAISS, PCA or OPQ": ("#d55e00", "s:"),
    "SymphonyQG": ("#e69f00", "P-"),
    "LoRANN": ("#56b4e9", "*-"),
    "ScaNN": ("#009e73", "^-"),
    "Lance": ("#cc79a7", "v-"),
    "pgvector hnsw": ("#444444", "D-"),
    "pgvector ivfflat": ("#999999", "x-"),
}


def frontier(points: list[Point]) -> list[Point]:
    """Keep the points that no other beats on both recall and speed."""
    kept: list[Point] = []
    for point in sorted(points, key=lambda point: (-point.recall, -point.qps)):
        if point.recall < 1 and (not kept or point.qps > kept[-1].qps):
            kept.append(point)
    return kept


def plot(panels: dict[str, Curves], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1.5 + 3.5 * len(panels), 4.2), layout="constrained")
    [axes] = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for panel, (title, curves) in zip(axes, panels.items(), strict=True):
        for name, points in curves.items():
            color, style = STYLES[name]
            recalls, speeds = zip(*((p.recall, p.qps) for p in frontier(points)), strict=True)
            panel.plot(recalls, speeds, style, color=color, label=name, markersize=4)
        panel.set(title=title, xlabel="recall@10", xscale="logit", yscale="log")
        panel.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
        panel.set_xlim(0.885, 0.994)
        panel.yaxis.set_major_formatter("{x:,.0f}")
        panel.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        panel.grid(alpha=0.3)
    axes[0].set_ylabel("queries per second, one core")
    lines, names = axes[0].get_legend_handles_labels()
    figure.legend(
        lines, names, loc="outside lower center", ncols=3 * len(panels) - 1, frameon=False
    )
    figure.savefig(path, dpi=130)
