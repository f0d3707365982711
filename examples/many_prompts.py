"""Answer several prompts in the same passes, for little more than the price of one."""

import tilefill

countries = ["France", "Japan", "Italy", "Egypt"]
with tilefill.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    results = model.generate_many([f"What is the capital of {country}?" for country in countries], max_tokens=16)
for country, result in zip(countries, results, strict=True):
    print(f"{country}: {result.text}")
