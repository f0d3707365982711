"""The diffusion ablation on the demo model. It resumes from its journal, so delete that after changing the code."""

import argparse
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tilefill
from tilefill import Diffusion
from tilefill.cost import CostTable
from tilefill.step import Query, Step

HERE = Path(__file__).parent
NPU = CostTable.load(HERE / "npu-llada-8b.json")
TUNING_SEED, REPORT_SEED = 2, 3
TUNING_TASKS, BLOCKS = 20, (7, 8, 15, 16, 31, 32)
CLOCKS = {"cpu": "seconds", "npu": "npu_seconds"}


class Run(NamedTuple):
    decoder: Diffusion
    tasks: int
    on_npu: bool = False
    """Planned with the NPU's table. Decoders that do not plan run once, and serve both tables."""
    skips_logits: bool = True

    def key(self, seed, task):
        return f"{self.decoder} {self.on_npu} {self.skips_logits} {seed} {task}"


def ladder(table, baseline_block, many, some, few):
    npu = table == "npu"
    runs = {
        f"baseline: threshold, block {baseline_block}": Run(Diffusion("threshold", block=baseline_block), many),
        "exact": Run(Diffusion("exact"), few // 2),
        "+ cache": Run(Diffusion("exact", cache="dual"), few // 2),
        "+ threshold": Run(Diffusion("threshold"), some),
        "+ window": Run(Diffusion(lookahead=0, revision=False), few, npu),
        "+ lookahead": Run(Diffusion(revision=False), few if npu else some, npu),
        "+ revision, every row's logits": Run(Diffusion(), few, npu, skips_logits=False),
        "+ logit skipping: fast": Run(Diffusion(), many, npu),
    }
    if npu:
        runs["fast, block 8, no lookahead"] = Run(Diffusion(block=8, lookahead=0), some, npu)
        runs["fast, block 8"] = Run(Diffusion(block=8), some, npu)
    return runs


def watched(run, prices):
    def decode(request):
        decoding, reply = run.decoder(replace(request, cost=NPU) if run.on_npu else request), None
        while True:
            try:
                message = decoding.send(reply)
            except StopIteration:
                return
            if isinstance(message, Step):
                prices.append(NPU.seconds(len(message.tokens)))
            if isinstance(message, Step) and not run.skips_logits:
                asked = {query.row: query for query in message.queries}
                answers = yield replace(message, queries=[asked.get(r, Query(r)) for r in range(len(message.tokens))])
                reply = [answers[row] for row in asked]
            else:
                reply = yield message

    return decode


class Journal:
    def __init__(self, path, threads):
        self.path, self.model = path, tilefill.load("demo-diffusion", threads=threads)
        self.model.generate("Warm up.", max_tokens=8)
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        self.done = dict(map(json.loads, lines))

    def outcomes(self, runs, seed):
        """Runs take turns on each task, so that a noisy minute slows them all alike."""
        count = max(run.tasks for run in runs)
        listing = subprocess.check_output([sys.executable, HERE / "make_tasks.py", str(seed), str(count)])
        for index, task in enumerate(map(json.loads, listing.splitlines())):
            for run in runs:
                if index < run.tasks and (key := run.key(seed, index)) not in self.done:
                    self.done[key] = self.answer(run, task)
                    with self.path.open("a") as file:
                        file.write(json.dumps([key, self.done[key]]) + "\n")
        return [[self.done[run.key(seed, index)] for index in range(run.tasks)] for run in runs]

    def answer(self, run, task):
        prices = []
        result = self.model.generate(task["prompt"], max_tokens=64, decoder=watched(run, prices))
        stats, correct = result.stats, result.text.strip() == task["answer"]
        counts = {"correct": int(correct), "passes": stats.passes, "rows": stats.rows}
        return counts | {"seconds": stats.total_s, "npu_seconds": sum(prices)}


def column(outcomes, name):
    return np.array([outcome[name] for outcome in outcomes], float)


def paired(outcomes, reference, clock):
    """The gain in accuracy and the speed-up over the same tasks, with bootstrapped 95% intervals."""
    count = min(len(outcomes), len(reference))
    picks = np.vstack([np.arange(count), np.random.default_rng(0).integers(count, size=(2000, count))])
    gain = 100 * (column(outcomes, "correct")[picks] - column(reference, "correct")[picks]).mean(axis=1)
    speed = column(reference, clock)[picks].sum(axis=1) / column(outcomes, clock)[picks].sum(axis=1)
    (g, g_low, g_high), (s, s_low, s_high) = ([x[0], *np.percentile(x[1:], (2.5, 97.5))] for x in (gain, speed))
    return f"{g:+.1f} ({g_low:+.1f} to {g_high:+.1f})", f"{s:.2f}x ({s_low:.2f} to {s_high:.2f})"


def report(results, clock):
    print(
        "\n| Decoder | Tasks | Accuracy | Passes | Rows | Seconds | Points over baseline | Speed-up |\n"
        + "|---" * 8
        + "|"
    )
    baseline = next(iter(results.values()))
    for label, outcomes in results.items():
        correct, passes, rows, seconds = (
            column(outcomes, name).mean() for name in ("correct", "passes", "rows", clock)
        )
        gain, speed = ("", "") if outcomes is baseline else paired(outcomes, baseline, clock)
        cells = (label, len(outcomes), f"{correct:.1%}", f"{passes:.1f}", f"{rows:.0f}", f"{seconds:.3f}", gain, speed)
        print("|", " | ".join(map(str, cells)), "|")
    print()
    fast = "+ logit skipping: fast"
    pairs = [(fast, other) for other in ("exact", "+ threshold", "+ lookahead")]
    for label, other in [*pairs, ("fast, block 8", "fast, block 8, no lookahead")]:
        if label in results:
            print("{} against {}: {} points, {}".format(label, other, *paired(results[label], results[other], clock)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--journal", type=Path, default=HERE.parent / "build" / "ablation.jsonl")
    parser.add_argument("--tables", nargs="+", choices=CLOCKS, default=list(CLOCKS))
    sizes = "for fast and its baseline; for the other comparisons; and for the remaining steps"
    parser.add_argument("--tasks", type=int, nargs=3, default=[1000, 1000, 80], help=sizes)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    options.journal.parent.mkdir(exist_ok=True)
    journal = Journal(options.journal, options.threads)
    trials = journal.outcomes([Run(Diffusion("threshold", block=size), TUNING_TASKS) for size in BLOCKS], TUNING_SEED)
    for table in options.tables:
        seconds = {size: column(outcomes, CLOCKS[table]).mean() for size, outcomes in zip(BLOCKS, trials, strict=True)}
        print(
            f"\n{table}: threshold's seconds by block, on the tuning seed:",
            {k: round(float(v), 3) for k, v in seconds.items()},
        )
        runs = ladder(table, min(seconds, key=seconds.get), *options.tasks)
        report(dict(zip(runs, journal.outcomes(list(runs.values()), REPORT_SEED), strict=True)), CLOCKS[table])


if __name__ == "__main__":
    main()
