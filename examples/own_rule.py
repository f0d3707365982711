"""A commit rule of your own: Fast-dLLM's factor rule, which takes more tokens the surer the model is of them all."""

import tilefill


def by_factor(open_positions):
    ranked = sorted(open_positions, key=lambda candidate: -candidate.confidence)
    safe = [count for count, last in enumerate(ranked, 1) if (count + 1) * (1 - last.confidence) < 1]
    return ranked[: max(safe, default=1)]


with tilefill.load("demo-diffusion") as model:
    result = model.generate("Sort these numbers: 7, 9, 6, 8, 1, 0, 3", decoder=tilefill.Diffusion(select=by_factor))
print(result.text)
print(f"{result.stats.output_tokens} tokens in {result.stats.passes} passes")
