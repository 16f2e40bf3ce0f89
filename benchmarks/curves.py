"""The picture of `benchmarks.control`: returns against steps and against minutes."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

# By row, each method's mean score after so many of our steps, from the result files of its authors
# (dojeon-ai/SimbaV2, danielpalenicek/xqc) and, for SAC on DeepMind Control, of SonyResearch/simba.
PUBLISHED = {
    "cheetah-run": {"SAC": {25e3: 179, 50e3: 329}, "XQC": {50e3: 722}, "SimbaV2": {50e3: 642}},
    "walker-run": {"SAC": {25e3: 98, 50e3: 261}, "XQC": {50e3: 661}, "SimbaV2": {50e3: 680}},
    "reacher-hard": {"SAC": {25e3: 252, 50e3: 605}, "XQC": {50e3: 936}, "SimbaV2": {50e3: 919}},
    "quadruped-walk": {"SAC": {25e3: 111, 50e3: 76}, "XQC": {50e3: 609}, "SimbaV2": {50e3: 804}},
    "halfcheetah": {
        "SAC": {50e3: 4212, 100e3: 6156},
        "XQC": {50e3: 6754, 100e3: 8597},
        "SimbaV2": {50e3: 5887, 100e3: 7328},
    },
    "walker2d": {
        "SAC": {50e3: 384, 100e3: 690},
        "XQC": {50e3: 2374, 100e3: 3612},
        "SimbaV2": {50e3: 601, 100e3: 3023},
    },
    # Read off the plot in kenjyoung/MinAtar. These are returns in training, with epsilon at 0.1.
    "breakout": {"DQN": {1e6: 9, 2e6: 9.5, 5e6: 10}},
    "asterix": {"DQN": {1e6: 7, 2e6: 14, 5e6: 17}},
    "freeway": {"DQN": {1e6: 48, 2e6: 50, 5e6: 50}},
}
MARKS = {"SAC": "C7s", "XQC": "C1^", "SimbaV2": "C2D", "DQN": "C3v"}
POINTS = 25


def draw(results: dict[str, list[dict]], path: Path) -> None:
    """A panel for each row that has published scores. Its upper axis is the time of one core."""
    names = [name for name in results if name in PUBLISHED]
    columns = 4 if len(names) % 4 == 0 else min(len(names), 5)
    rows = -(-len(names) // columns)
    size = 3 * max(columns, 3), 2.9 * rows + 0.4  # wide enough for the legend
    figure, panels = plt.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
    legend = {}
    for panel, name in zip(panels.flat, names, strict=False):
        draw_panel(panel, name, results[name])
        handles, labels = panel.get_legend_handles_labels()
        legend |= zip(labels, handles, strict=True)
    for panel in panels.flat[len(names) :]:
        panel.remove()
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=100)


def draw_panel(panel: plt.Axes, name: str, runs: list[dict]) -> None:
    curves = [np.array(run["curve"]).T for run in runs]
    last = min(steps[-1] for steps, _, _ in curves)
    edges = np.linspace(0, last, POINTS + 1)[1:]
    # Each point is the mean of two records, which calms the curves of noisy tasks.
    grid = np.stack([edges - last / POINTS / 2, edges])
    returns = np.array([np.interp(grid, steps, values).mean(0) for steps, _, values in curves])
    panel.plot(edges, returns.mean(0), "C0", label="auto, in training")
    panel.fill_between(edges, returns.min(0), returns.max(0), color="C0", alpha=0.2, linewidth=0)
    evaluated = np.mean([run["return"] for run in runs])
    panel.plot(last, evaluated, "C0*", markersize=11, label="auto, evaluated")
    for method, scores in PUBLISHED[name].items():
        panel.plot(list(scores), list(scores.values()), MARKS[method], label=f"{method}, published")
    panel.set(title=name, xlabel="steps", xlim=(0, 1.05 * last))
    panel.xaxis.set_major_formatter(plt.matplotlib.ticker.EngFormatter(sep=""))
    rate = np.mean([run["seconds"] for run in runs]) / 60 / last
    minutes = panel.secondary_xaxis("top", (lambda x: x * rate, lambda x: x / rate))
    minutes.set_xlabel("minutes of one core")
