"""Speculation on Spec-Bench (Xia et al.): each drafter against plain greedy decoding of one model.

python benchmarks/speculation.py question.jsonl ngram demo-diffusion demo-diffusion,chain=3 [--model M] [--prompts 1]

A drafter is anything that `--draft` takes; `,chain=N` or `,tree=N` after it turns the pruner off. Every setting
answers a prompt before the next prompt starts, so that drift reaches all alike. With `--results` it resumes.
"""

import argparse
import json
import random
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import tilefill

GROUPS = ("chat", "translation", "summarization", "qa", "math_reasoning", "rag")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("questions", type=Path)
parser.add_argument("drafters", nargs="+")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--quant", default="auto")
parser.add_argument("--groups", nargs="+", default=GROUPS, choices=GROUPS)
parser.add_argument("--prompts", type=int, default=10, choices=range(1, 11), help="of each group")
parser.add_argument("--first", type=int, default=0, choices=range(8), help="the reported prompts start from 0")
parser.add_argument("--max-tokens", type=int, default=128)
parser.add_argument("--results", type=Path, help="JSON Lines, a run on each")
arguments = parser.parse_args()

SETTINGS = ["plain", *dict.fromkeys(arguments.drafters)]
SETUP = [arguments.model, arguments.quant, arguments.max_tokens]


def decoder_of(setting):
    if shaped := re.fullmatch(r"(.+),(chain|tree)=(\d+)", setting):
        return tilefill.Speculative(shaped[1], **{shaped[2]: int(shaped[3])})
    return None if setting == "plain" else tilefill.Speculative(setting)


def run_of(model, prompt, setting):
    """All after the first token. The prompt is in the prefix cache, so that one takes a single pass."""
    result = model.generate(prompt, max_tokens=arguments.max_tokens, decoder=decoder_of(setting))
    stats = result.stats
    decoded = stats.output_tokens - (result.finish_reason == "length")
    rejected = stats.rows + stats.cached_tokens - stats.prompt_tokens - decoded
    counts = {"decoded": decoded, "passes": stats.passes - 1, "rejected": rejected}
    return {"tokens": result.tokens, "seconds": stats.total_s - stats.ttft_s} | counts


def measure(numbers, done):
    questions = [json.loads(line)["turns"][0] for line in arguments.questions.read_text().splitlines()]
    with tilefill.load(arguments.model, quant=arguments.quant) as model:
        for setting in SETTINGS:  # loads each drafter, and maps its weights
            model.generate("Hello", max_tokens=4, decoder=decoder_of(setting))
        for number in numbers:
            missing = [setting for setting in SETTINGS if number not in done[setting]]
            if missing:
                model.generate(questions[number], max_tokens=1)
            for setting in random.Random(number).sample(missing, len(missing)):
                run = done[setting][number] = run_of(model, questions[number], setting)
                if arguments.results:
                    with arguments.results.open("a") as file:
                        print(json.dumps({"setup": SETUP, "setting": setting, "question": number} | run), file=file)


def report(numbers, done):
    """Returns whether every drafter gave plain decoding's tokens."""

    def rate(setting, part):
        runs = [run for run in map(done[setting].get, part) if run["decoded"]]
        return median([run["decoded"] / run["seconds"] for run in runs] or [float("nan")])

    def total(setting, field):
        return sum(done[setting][number][field] for number in numbers)

    same = {each: sum(done[each][at]["tokens"] == done["plain"][at]["tokens"] for at in numbers) for each in SETTINGS}
    parts = [numbers, *([number for number in numbers if GROUPS[number // 80] == group] for group in arguments.groups)]
    print(f"{arguments.model}, {len(numbers)} prompts. Tokens/s is their median, and each ratio is of medians.\n")
    print("drafter | same text | tokens a pass | rejected rows | tokens/s | all", *arguments.groups, sep=" | ")
    for setting in SETTINGS:
        per_pass = total(setting, "decoded") / max(1, total(setting, "passes"))
        counts = f"{same[setting]}/{len(numbers)}", f"{per_pass:.2f}", total(setting, "rejected")
        ratios = (f"{rate(setting, part) / rate('plain', part):.2f}x" for part in parts)
        print(setting, *counts, f"{rate(setting, numbers):.1f}", *ratios, sep=" | ")
    return set(same.values()) == {len(numbers)}


# Every eighth prompt of a group's 80, so that MT-Bench's eight categories all appear.
numbers = [
    80 * GROUPS.index(group) + 8 * index + arguments.first
    for index in range(arguments.prompts)
    for group in arguments.groups
]
done = defaultdict(dict)
if arguments.results and arguments.results.exists():
    for run in map(json.loads, arguments.results.read_text().splitlines()):
        if run["setup"] == SETUP:
            done[run["setting"]][run["question"]] = run
if any(number not in done[setting] for setting in SETTINGS for number in numbers):
    measure(numbers, done)
if not report(numbers, done):
    sys.exit("a drafter changed the text")
