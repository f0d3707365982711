"""A whole decoder: run the entire canvas at each pass, and commit the four leftmost masks.

Run this file, or name the decoder on the command line:
tilefill run demo-diffusion -p "Sort these numbers: 7, 9, 6, 8, 1, 0, 3" --decoder examples/own_decoder.py:four_a_pass
"""

import tilefill
from tilefill.experimental import Emit, Step


def four_a_pass(request):
    if request.rules is None:
        raise tilefill.InvalidOption("four_a_pass needs a diffusion model; try demo-diffusion")
    canvas = [*request.prompt, *[request.rules.mask_token] * request.max_tokens, *request.suffix]
    end = len(request.prompt) + request.max_tokens
    shift = 1 if request.rules.shifted else 0
    for start in range(len(request.prompt), end, 4):
        positions = range(start, min(start + 4, end))
        queries = [request.query(row=position - shift, position=position) for position in positions]
        answers = yield Step(canvas, range(len(canvas)), queries, visible=len(canvas))
        tokens = [answer.token for answer in answers]
        canvas[positions.start : positions.stop] = tokens
        yield Emit(tokens)


if __name__ == "__main__":
    with tilefill.load("demo-diffusion") as model:
        result = model.generate("Sort these numbers: 8, 3, 7, 9", decoder=four_a_pass, max_tokens=32)
    print(result.text)
    print(f"{result.stats.output_tokens} tokens in {result.stats.passes} passes")
