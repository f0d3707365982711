"""Speculation on Spec-Bench (Xia et al.): each drafter against plain decoding, and the pruner against fixed shapes.

python benchmarks/speculation.py question.jsonl HEADS results.jsonl [--prompts 10] [--shape-prompts 10]

Every setting answers a prompt before the next prompt starts, so that drift reaches all alike. It resumes.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

import tilefill
from tilefill import Speculative

MODEL, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
GROUPS = ("chat", "translation", "summarization", "qa", "math_reasoning", "rag")

parser = argparse.ArgumentParser()
for name in ("questions", "heads", "results"):
    parser.add_argument(name, type=Path)
parser.add_argument("--prompts", type=int, default=10, help="of each group")
parser.add_argument("--shape-prompts", type=int, default=10, help="how many of them the fixed shapes answer")
parser.add_argument("--shape-draft", default=DRAFT)
parser.add_argument("--chains", type=int, nargs="*", default=[1, 2, 3])
parser.add_argument("--first", type=int, default=0, choices=range(8), help="the reported prompts start from 0")
arguments = parser.parse_args()

DRAFTERS = {"plain": None, "ngram": Speculative(), "135M": Speculative(DRAFT), "heads": Speculative(arguments.heads)}
SHAPES = {f"chain {size}": Speculative(arguments.shape_draft, chain=size) for size in arguments.chains}
SHAPES["tree 16"] = Speculative(arguments.shape_draft, tree=15)  # the root is a node too


def measure(done):
    """Every eighth prompt, so that MT-Bench's eight categories all appear."""
    questions = [json.loads(line)["turns"][0] for line in arguments.questions.read_text().splitlines()]
    with tilefill.load(MODEL, quant="q4") as model:
        for index in range(arguments.prompts):
            for number, group in enumerate(GROUPS):
                prompt = questions[80 * number + 8 * index + arguments.first]
                settings = DRAFTERS | (SHAPES if index < arguments.shape_prompts else {})
                missing = [name for name in settings if (group, index) not in done[name]]
                for name in random.Random(f"{group} {index}").sample(missing, len(missing)):
                    result = model.generate(prompt, max_tokens=128, decoder=settings[name])
                    stats, rows = result.stats, result.stats.rows + result.stats.cached_tokens
                    run = {"setting": name, "group": group, "index": index, "tokens": result.tokens}
                    run["seconds"] = stats.total_s - stats.ttft_s
                    run["rejected"] = (
                        rows - stats.prompt_tokens - stats.output_tokens + (result.finish_reason == "length")
                    )
                    done[name][group, index] = run
                    with arguments.results.open("a") as file:
                        print(json.dumps(run), file=file)


def total(runs, keys, field):
    return sum(runs[key][field] for key in keys)


done = defaultdict(dict)
for run in map(json.loads, arguments.results.read_text().splitlines() if arguments.results.exists() else []):
    done[run["setting"]][run["group"], run["index"]] = run
if arguments.prompts:
    measure(done)
plain = done["plain"]
keys = set.intersection(*(set(done[name]) for name in DRAFTERS))
assert all(run["tokens"] == plain[key]["tokens"] for runs in done.values() for key, run in runs.items() if key in keys)
rate = sum(len(plain[key]["tokens"]) - 1 for key in keys) / total(plain, keys, "seconds")
print(
    f"{len(keys)} prompts, all with the same tokens. Plain: {rate:.1f} tokens/s.\n\ndrafter", *GROUPS, "all", sep=" | "
)
for name in list(DRAFTERS)[1:]:
    parts = [*([key for key in keys if key[0] == group] for group in GROUPS), keys]
    print(
        name,
        *(f"{total(plain, part, 'seconds') / total(done[name], part, 'seconds'):.2f}x" for part in parts),
        sep=" | ",
    )
keys = keys.intersection(*(done[name] for name in SHAPES))
print(f"\n{len(keys)} prompts\nshape | against plain | rejected rows")
for name in (*list(DRAFTERS)[1:], *SHAPES) if keys else ():
    speed = total(plain, keys, "seconds") / total(done[name], keys, "seconds")
    print(f"{name} | {speed:.2f}x | {total(done[name], keys, 'rejected')}")
