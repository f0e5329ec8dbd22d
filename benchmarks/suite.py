"""Race trickbag, choosing its own network, against the peers on the sets of make_suite.py.

Every run is a whole process with a cold cache. trickbag's runs are kept under runs/.

python benchmarks/suite.py SUITE --quick --seeds 1
python benchmarks/suite.py SUITE --sets clothing solar --budgets 30 90 270
"""

import argparse
import math
from pathlib import Path
from statistics import fmean

import probe
from make_suite import HELD_OUT, TUNING
from peer import SETTINGS
from race import HEADER, PEER, contest, draw

from trickbag.models import create_model
from trickbag.tasks.classification.candidates import NETWORKS


def means(runs):
    """Seconds and top-1."""
    return tuple(map(fmean, zip(*runs, strict=True)))


def race(data, given):
    """Each contestant's runs, and for each target the points by which trickbag leads and its share of the time."""
    points, leads = {}, {}

    def against(target, peer, share=None):
        seconds, score = means(points[peer])
        budget = [f"--time={int(share * seconds)}s"] if share else []
        runs = contest(f"trickbag {' '.join(budget)}", [*ours, *budget], given.seeds, seconds)
        points["trickbag"] += runs
        leads[target] = means(runs)[1] - score, means(runs)[0] / seconds

    ours = ["-m", "trickbag", "train", data, "--json"]
    for size in (112,) if given.quick else (112, 224):
        points[f"probe, {size} px"] = contest(f"probe, {size} px", [probe.__file__, data, "--size", size], 1)
    points["trickbag"] = []
    against("half of the 112 px probe's time", "probe, 112 px", 1 / 2)
    if not given.quick:
        points["fine-tuning"] = contest("fine-tuning", [PEER, "whole", data], given.peer_seeds or given.seeds)
        best = max(("probe, 224 px", "fine-tuning"), key=lambda peer: means(points[peer])[1])
        against("a third of the best peer's time", best, 1 / 3)
        against("no options, against the best peer", best)
    for budget in given.budgets:
        points["trickbag"] += contest(f"trickbag --time={budget}s", [*ours, f"--time={budget}s"], given.seeds)
    return points, leads


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument(
        "--sets", nargs="+", choices=TUNING | HELD_OUT, default=TUNING, help="by default, the tuning sets"
    )
    parser.add_argument("--quick", action="store_true", help="race only the 112 px probe")
    parser.add_argument("--budgets", type=int, nargs="+", default=[], help="further times to give trickbag, in seconds")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, help="by default as many")
    parser.add_argument("--plot", type=Path, default="suite.png")
    given = parser.parse_args()
    for name in {probe.MODEL, SETTINGS["whole"]["model"], *(network.name for network in NETWORKS)}:
        create_model(name, pretrained=True)  # No run's time includes a download.

    panels, leads = {}, {}
    for name in given.sets:
        print(f"\n{name}\n\n{HEADER}")
        panels[name], leads[name] = race((given.suite / name).resolve(), given)
        draw(panels, given.plot)
    print("\n| Target | Lead in points: mean | Worst set | Largest share of the peer's time | Refused |")
    print("|---|---|---|---|---|")
    for target in next(iter(leads.values())):
        ran = {name: each[target] for name, each in leads.items() if not math.isnan(each[target][0])}
        refused = ", ".join(sorted(leads.keys() - ran.keys()))
        points, shares = zip(*ran.values() or [(math.nan, math.nan)], strict=True)
        worst = min(ran, key=ran.get, default="")
        print(f"| {target} | {fmean(points):+.1f} | {min(points):+.1f} {worst} | {max(shares):.0%} | {refused} |")


if __name__ == "__main__":
    main()
