"""Times the gradient of PEtab problems, and the way to the first one, beside AMICI's.

Run `python -m benchmarks.systems_biology PROBLEMS`, where each folder in PROBLEMS holds a YAML file
of its own name, as in Benchmark-Models-PEtab. Without it, a small example is written.
All times are processor time, on one thread.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

from ..processes import in_new_process
from ..timing import duration, print_table, ratio
from . import example, peer
from .measurement import measure

HEADER = (
    *("Problem", "Ours", "AMICI, as accurate", "Ratio", "AMICI at 1e-6", "Ratio"),
    *("Errors", "Our first gradient", "AMICI's build"),
)


def rows(paths: list[Path], builds: Path) -> Iterator[tuple]:
    ratios = []
    for path in paths:
        (folder := builds / path.stem).mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory() as cache:
            built = peer.recorded_build(folder) or in_new_process(cache, peer.build, path, folder)
            we, they = in_new_process(cache, measure, path, folder)
        equal, usual = they["equal"], they["usual"]
        ratios.append([run.seconds / we["seconds"] for run in (equal, usual)])
        yield (
            path.stem.split("_")[0],
            duration(we["seconds"]),
            f"{duration(equal.seconds)} ({equal.mode}, 1e{equal.power})",
            ratio(ratios[-1][0]),
            f"{duration(usual.seconds)} ({usual.mode})",
            ratio(ratios[-1][1]),
            " / ".join(f"{error:.0e}" for error in they["errors"]),
            *map(duration, (we["first"], built)),
        )
    equal, usual = (ratio(geometric_mean(column)) for column in zip(*ratios, strict=True))
    yield "Geometric mean", "", "", equal, "", usual, "", "", ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="?", type=Path)
    parser.add_argument("--builds", type=Path, help="keep AMICI's builds, and their times, here")
    parser.add_argument("--only", nargs="+", default=[""], help="the beginnings of some names")
    given = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if given.problems is None:
            example.write(Path(scratch))
        found = sorted((given.problems or Path(scratch)).resolve().glob("*/*.yaml"))
        chosen = [x for x in found if x.stem == x.parent.name and x.stem.startswith((*given.only,))]
        print_table(HEADER, rows(chosen, (given.builds or Path(scratch) / "builds").resolve()))
