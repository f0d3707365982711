"""A left-to-right model with fill-in-the-middle tokens is asked in the order that it was trained on."""

import shutil

import pytest
from support import FIXTURES

import tilefill

PREFIX, SUFFIX, MIDDLE = 281, 283, 284


@pytest.mark.parametrize("spelling", ["<|fim_{}|>", "<fim_{}>"])
def test_prefix_suffix_middle(tmp_path, spelling):
    folder = shutil.copytree(FIXTURES / "llama", tmp_path / "coder", ignore=shutil.ignore_patterns("*.gguf"))
    for path in folder.glob("tokenizer*.json"):
        text = path.read_text()
        for old, new in (("im_start", "prefix"), ("startoftext", "suffix"), ("mask", "middle")):
            text = text.replace(f"<|{old}|>", spelling.format(new))
        path.write_text(text)
    model, options = tilefill.load(folder), {"max_tokens": 9, "ignore_eos": True}
    before, after = f"x = {spelling.format('middle')}", "\nprint(x)"
    prompt = [PREFIX, *model.tokenize(before), SUFFIX, *model.tokenize(after), MIDDLE]
    filled = model.infill(before, after, **options)
    assert (filled.tokens, filled.stats.prompt_tokens) == (model.generate(prompt, **options).tokens, len(prompt))
