import json
import shutil

import numpy as np
import pytest
from support import FIXTURES

from tilefill import InvalidOption
from tilefill.evaluate.perplexity import perplexity
from tilefill.loading.runtime import LoadOptions, start
from tilefill.model.model import Model

TEXT = "the quick fox <|im_end|> jumps over the river.\r\n" * 4
BOS = 283


@pytest.mark.parametrize(("adds_bos", "window", "chunks"), [(False, 32, None), (True, 33, 2), (True, 40, 99)])
def test_perplexity_equals_one_worked_out_from_logits(tmp_path, adds_bos, window, chunks):
    config = shutil.copytree(FIXTURES / "llama", tmp_path / "model") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"add_bos_token": adds_bos}))
    runtime = start(config.parent, LoadOptions(quant="f32", kv="f32"))
    with Model(runtime) as model:
        score = perplexity(runtime, TEXT, window, chunks)
        tokens = [BOS] * adds_bos + model.tokenize(TEXT[:-1])
        windows = np.array(tokens[: len(tokens) // window * window]).reshape(-1, window)[:chunks]
        if adds_bos:
            windows[:, 0] = BOS
        probabilities = []
        for ids in windows:
            weights = np.exp(model.logits(ids.tolist()).astype(np.float64))
            probabilities += [weights[at - 1, ids[at]] / weights[at - 1].sum() for at in range(window // 2 + 1, window)]
    assert (score.chunks, score.scored_tokens) == (len(windows), len(probabilities))
    assert score.perplexity == pytest.approx(np.exp(-np.log(probabilities).mean()), rel=1e-4)


def test_two_windows_of_text_are_needed_and_a_final_newline_does_not_count():
    runtime = start(FIXTURES / "llama", LoadOptions())
    with Model(runtime):
        assert perplexity(runtime, "x" * 32, 16).chunks == 2
        with pytest.raises(InvalidOption, match=r"31 tokens.*at least 32"):
            perplexity(runtime, "x" * 31 + "\n", 16)
