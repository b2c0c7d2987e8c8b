"""The product beside pythae and a plain PyTorch loop, in interleaved rounds of fresh processes."""

import argparse
import json
from collections import defaultdict
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import median

import common
from contestants import PROGRAMS, SHAPE, WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    installed = [name for name in PROGRAMS if name != "pythae" or find_spec("pythae")]
    parser.add_argument("--programs", nargs="+", choices=installed, default=installed, help="ratios are to the first")
    arguments, timings, matrix_rates = parser.parse_args(), defaultdict(list), []
    for _, workload in product(range(arguments.rounds), arguments.workloads):
        matrix_rates.append(common.measure_matrix_rate())
        for program in arguments.programs:
            output, _, host_gb = common.run_child(Path(__file__).with_name("contestants.py"), program, workload)
            rate, warm_up_seconds, device_gb = json.loads(output.partition("\nRESULT")[2].splitlines()[0])
            timings[workload, program].append((rate, warm_up_seconds, device_gb or host_gb))

    print(f"{common.DEVICE}, {common.PRECISION}, matrix rate {median(matrix_rates) / 1e9:,.0f} GFLOP/s")
    first = arguments.programs[0]
    common.print_heading("work", "program", "images/s (range)", f"{first} is", "of matrix rate", "warm-up s", "peak GB")
    for (name, program), rounds in timings.items():
        workload, (rates, warm_ups, peaks) = WORKLOADS[name], zip(*rounds, strict=True)
        flops = common.count_flops(workload.config, SHAPE, workload.k if workload.is_evaluation else None)
        common.print_row(
            name,
            program,
            f"{median(rates):,.0f} ({min(rates):,.0f}-{max(rates):,.0f})",
            f"{median(timing[0] / rate for timing, rate in zip(timings[name, first], rates, strict=True)):.1f}x",
            f"{median(rates) * flops / median(matrix_rates):.0%}",
            f"{median(warm_ups):.1f}",
            f"{median(peaks):.2f}",
        )


if __name__ == "__main__":
    main()
