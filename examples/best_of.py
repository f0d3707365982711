"""Sample six answers in the same passes, and keep the one that a function of yours likes best.

Without `scorer` the answers vote, which suits sums and short answers.
"""

import tilefill


def near_ten_words(_prompt, text):
    return -abs(len(text.split()) - 10)


with tilefill.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    search = tilefill.BestOfN(6, scorer=near_ten_words)
    result = model.generate("Describe the sea in one short sentence.", decoder=search, max_tokens=24, seed=1)
for candidate in result.candidates:
    print(f"{candidate.score:3.0f} {candidate.text!r}")
print(f"Chosen: {result.text!r}")
