"""`pytest benchmarks/`: us beside the bare loop and the peers. These report, and assert no time."""

import contextlib

import pytest
import workloads

from vecexec.cli import timing

STEPPING = workloads.stepping()


def report(benchmark, capsys, title, contenders, unit, rounds):
    """pytest-benchmark times the contenders' rounds together, and we print the ratios within."""
    rates = {name: [] for name in contenders}

    def one_round():
        for name, rate in timing.interleave(contenders, 1, 0.08, warm_up=False).items():
            rates[name] += rate

    timing.interleave(contenders, 0, 0.08)
    benchmark.pedantic(one_round, rounds=rounds)
    ratios = {name: timing.Ratio.of(each, rates[unit]) for name, each in rates.items()}
    benchmark.extra_info.update({name: ratio._asdict() for name, ratio in ratios.items()})
    with capsys.disabled():
        print(f"\n{timing.markdown({title: ratios})}")


@pytest.mark.parametrize("name", STEPPING)
def test_stepping(benchmark, capsys, name):
    factory, size, envpool_id = STEPPING[name]
    with contextlib.ExitStack() as stack:
        found = timing.contenders(stack, factory, size, envpool_id=envpool_id)
        report(benchmark, capsys, name, found, timing.BARE, 15)


def test_sampling(benchmark, capsys):
    with contextlib.ExitStack() as stack:
        found = workloads.promp_samplers(stack)
        assert {len(sample()) for sample in found.values()} == {800}
        timed = {name: workloads.timed(sample) for name, sample in found.items()}
        report(benchmark, capsys, "ProMP's setting", timed, "baseline", 7)
