from matplotlib.figure import Figure


def draw(standings, path):
    """A bar from 1 to each ratio, and a tick at its target."""
    figure = Figure((9, 0.3 * len(standings) + 1.1), layout="constrained")
    axes = figure.subplots()
    for row, each in enumerate(standings):
        is_met = each.ratio >= each.target
        axes.barh(row, each.ratio - 1, 0.6, left=1, color="#4477aa" if is_met else "#cc6677")
        axes.plot([each.target] * 2, [row - 0.42, row + 0.42], color="black")
        label = f"  {each.ratio:.2f}" + ("" if is_met else ", missed")
        axes.text(max(each.ratio, each.target, 1), row, label, va="center", size=9)
    axes.set_yticks(range(len(standings)), [f"{each.title} / {each.peer}" for each in standings], size=9)
    axes.set(xscale="log", xlim=(0.3, 16), ylim=(len(standings) - 0.4, -0.6))
    axes.set_xlabel("The peer's time over ours; a tick marks the target")
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
    axes.minorticks_off()
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
