"""How often diagnosis names the planted cause, and how long it takes on a 256 x 256 pair."""

import itertools

import tensorprint as tp
from benchmarks import planted
from benchmarks.timing import seconds


def main() -> None:
    found = planted.score(itertools.chain(planted.cases(0), planted.cases(1, [(512, 640)])))
    print(f"planted kind named first: {found.planted - len(found.missed)} of {found.planted}")
    print(f"no wrong finding:         {found.total - len(found.wrong)} of {found.total}")
    times = sorted(
        (
            seconds(lambda case=case: str(tp.compare(case.actual, case.expected, case.rule)), 3),
            case.name,
        )
        for case in planted.cases(0, [(256, 256)])
        if "normal, float32" in case.name
    )
    print(f"256 x 256, with the report: median {times[len(times) // 2][0] * 1e3:.1f} ms")
    for time, name in times[-3:]:
        print(f"  {time * 1e3:.1f} ms  {name}")
