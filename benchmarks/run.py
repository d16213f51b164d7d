"""Print and save all tables, those of docs/performance.md among them, and draw the README's chart.

python benchmarks/run.py [SECTION ...] [--docs]
"""

from __future__ import annotations

import argparse
import inspect
import logging
import re
from pathlib import Path

import adapters
import loops
import sampling
import stepping
import stock
import suite
import threads
import training

from vecexec.cli import timing

SECTIONS = {
    section.__name__: section
    for section in (
        *(stock.stock, stock.stock_sizes, stock.randomized, stock.own_cost),
        *(suite.meta_batch, suite.robots, suite.small, suite.ants),
        *(adapters.ml10, adapters.metaworld_costs, adapters.jax_envs),
        *(loops.loops, loops.cache),
        *(stepping.stepping, stepping.crowded, stepping.batched, stepping.sb3),
        *(stepping.start_up, stepping.model),
        *(sampling.sampling, sampling.balance, sampling.overlap, sampling.memory, sampling.scaling),
        *(training.schedules, training.collector, training.atari, training.dataset),
        *(threads.waiting, threads.threads),
        sampling.ray,
    )
}
DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--out", type=Path, default=Path(".benchmarks"))
    parser.add_argument("--docs", action="store_true", help="also rewrite the figures in docs/")
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"SECTION must be one of {', '.join(SECTIONS)}, got {unknown.pop()!r}")
    logging.getLogger("vecexec").setLevel(logging.ERROR)
    args.out.mkdir(parents=True, exist_ok=True)
    environment, texts = timing.environment(), {}
    print(environment)
    for name in args.sections or SECTIONS:
        table = SECTIONS[name](args.rounds)
        if not table:
            print(f"\n{name}: left out, as a package that it needs is not installed")
            continue
        texts[name] = timing.markdown(table)
        print(f"\n{name}: {inspect.getdoc(SECTIONS[name])}\n{texts[name]}", flush=True)
        (args.out / f"{name}.md").write_text(f"{environment}\n\n{texts[name]}\n")
        if name == "stock":
            stock.draw(table, (DOCS if args.docs else args.out) / "speed.png")
    if args.docs:
        page = (DOCS / "performance.md").read_text()
        if not args.sections:  # some need a virtual environment of their own
            texts["environment"] = environment
        for name, text in texts.items():
            page = re.sub(rf"(?s)(<!-- {name} -->).*?(<!-- end -->)", rf"\1\n{text}\n\2", page)
        (DOCS / "performance.md").write_text(page)


if __name__ == "__main__":
    main()
