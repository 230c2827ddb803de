"""What transformers computes for the tests' batch, once for each model."""

from functools import cache

from mcore_rl.reference import load_reference, plain_tensors, reference_backward
from mcore_rl.verify import random_samples
from tests.helpers import arrays

SAMPLES = random_samples(321, lengths=(150, 65, 64, 37, 3, 2, 1))


@cache
def expected_pass(folder, samples=None):
    """The log-probabilities, the loss and every gradient, on the first `samples`."""
    model = load_reference(folder)
    logprobs = reference_backward(model, SAMPLES[:samples])
    return arrays(plain_tensors(model, gradients=True) | {"logprobs": logprobs, "loss": -logprobs.mean()})
