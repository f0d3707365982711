"""Watch a diffusion model fill in its answer: after each pass, the final text and [the rest], masks as dots."""

import tilefill

final = ""
with tilefill.load("demo-diffusion") as model:
    for chunk in model.stream("Reverse the order of these words: rabbit window ladder candle river", max_tokens=32):
        final += chunk.text
        if preview := "".join("·" if cell.state == "masked" else cell.text for cell in chunk.canvas):
            print(f"{final}[{preview}]")
print(final)
print(f"{chunk.result.stats.output_tokens} tokens in {chunk.result.stats.passes} passes")
