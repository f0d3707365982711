"""How fluent models' open-ended answers are: their perplexity under a larger model, and how much they repeat.

Loops lower perplexity, so read the two together. It resumes from its journal, so delete that when weights change.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np

import tilefill

JUDGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MT_BENCH, PROMPTS, TOKENS = 80, 50, 256
SPANS = {"1-64": slice(64), "1-256": slice(TOKENS), "193-256": slice(192, TOKENS)}


def judged(judge, prompt, tokens):
    """The surprise of each token. The models share the judge's vocabulary."""
    turn = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    context = judge.tokenize(turn, parse_special=True)
    logits = judge.logits(context + tokens)[len(context) - 1 : -1].astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return (np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(tokens)), tokens]).tolist()


def answers(name, prompts, judge, journal, threads):
    lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
    done = {entry["prompt"]: entry for entry in map(json.loads, lines) if entry["model"] == name}
    source, *settings = name.split(",")
    options = {key: float(value) for key, value in (setting.split("=") for setting in settings)}
    with tilefill.load(source, device="cpu", threads=threads) as model:
        for prompt in prompts:
            if prompt not in done:
                result = model.generate(prompt, max_tokens=TOKENS, seed=0, **options)
                entry = {"model": name, "prompt": prompt, "tokens": result.tokens, "text": result.text}
                done[prompt] = entry | {"surprises": judged(judge, prompt, result.tokens)}
                with journal.open("a") as file:
                    file.write(json.dumps(done[prompt]) + "\n")
    return [done[prompt] for prompt in prompts]


def repeats(words, size):
    """How many runs of that many words have come before, and how many runs there are."""
    runs = [tuple(words[at : at + size]) for at in range(len(words) - size + 1)]
    return len(runs) - len(set(runs)), len(runs)


def sums(entry, span, judge):
    """Numerators and denominators: of surprise, of repeated words, and of repeated runs of four."""
    surprises, words = entry["surprises"][span], re.findall(r"\w+", judge.detokenize(entry["tokens"][span]).lower())
    return [(sum(surprises), len(surprises)), repeats(words, 1), repeats(words, 4)]


def figures(table):
    totals = table.sum(axis=-3)
    shares = totals[..., 0] / np.where(totals[..., 1], totals[..., 1], np.nan)
    return np.concatenate([np.exp(shares[..., :1]), 100 * shares[..., 1:]], axis=-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl, which starts with MT-Bench's")
    parser.add_argument("models", nargs="+", help="NAME or NAME,temperature=0.7; each is compared with the first")
    parser.add_argument("--journal", type=Path, default=Path("build/fluency.jsonl"))
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    options.journal.parent.mkdir(exist_ok=True)
    questions = options.questions.read_text(encoding="utf-8").split("\n")
    prompts = [json.loads(questions[at * MT_BENCH // PROMPTS])["turns"][0] for at in range(PROMPTS)]
    judge = tilefill.load(JUDGE, quant="q4", device="cpu", threads=options.threads)
    entries = {name: answers(name, prompts, judge, options.journal, options.threads) for name in options.models}
    picks = np.random.default_rng(0).integers(PROMPTS, size=(2000, PROMPTS))
    print(
        "| Tokens | Model | Answers | Their tokens | Perplexity | Repeated words, % | Repeated four-word runs, % |\n"
        + "|---" * 7
        + "|"
    )
    for label, span in SPANS.items():
        tables = {name: np.array([sums(entry, span, judge) for entry in own]) for name, own in entries.items()}
        first = tables[options.models[0]]
        for name, table in tables.items():
            cells = [f"{figure:.2f}" for figure in figures(table)]
            if table is not first:  # the paired difference's 95% interval
                bounds = np.percentile(figures(table[picks]) - figures(first[picks]), (2.5, 97.5), axis=0).T
                cells = [f"{cell} ({low:+.2f} to {high:+.2f})" for cell, (low, high) in zip(cells, bounds, strict=True)]
            print(
                "|",
                " | ".join([label, name, str(np.count_nonzero(table[:, 0, 1])), f"{table[:, 0, 1].sum():.0f}", *cells]),
                "|",
            )


if __name__ == "__main__":
    main()
