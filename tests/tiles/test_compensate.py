import numpy as np
import pytest

from tilefill.tiles.compensate import Compensator
from tilefill.tiles.formats import FORMATS
from tilefill.tiles.quantize import dequantize


@pytest.mark.parametrize("name", ["q4", "q4m", "q6"])
def test_codes_are_those_of_the_textbook_update(name):
    """Optimal brain surgeon: round one input, correct the others by the inverse Hessian, and remove that input."""
    rng, format = np.random.default_rng(0), FORMATS[name]
    inputs = (rng.standard_normal((400, 160)) @ rng.standard_normal((160, 160))).astype(np.float32)
    weights, gram = rng.standard_normal((8, 160), np.float32), inputs.T @ inputs
    result = Compensator(gram).quantize(weights, format)

    inverse = np.linalg.inv(gram + 0.01 * np.diag(gram).mean() * np.eye(160))
    expected = weights.astype(np.float64)
    for at in np.argsort(-np.diag(gram)):
        scale, minimum = result.scales[:, at // 32], result.minimums[:, at // 32]
        rounded = np.rint((expected[:, at] - minimum) / scale).clip(-format.zero, format.zero - 1) * scale + minimum
        expected -= np.outer((expected[:, at] - rounded) / inverse[at, at], inverse[at])
        inverse -= np.outer(inverse[:, at], inverse[at]) / inverse[at, at]
    np.testing.assert_allclose(dequantize(result, format), expected, atol=1e-5)


def test_inputs_that_never_fire_are_rounded_plainly():
    weights = np.random.default_rng(0).standard_normal((4, 32), np.float32)
    result = Compensator(np.zeros((32, 32), np.float32)).quantize(weights, FORMATS["q8"])
    assert np.abs(dequantize(result, FORMATS["q8"]) - weights).max() < 0.03
