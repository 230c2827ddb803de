"""A running `mcore-rl serve`, and Tinker's own client for it."""

import os
import re
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import tinker
from tinker.lib.internal_client_holder import InternalClientHolder

from tests.support.models import overrides
from tests.support.rl import Command

KEY = "tml-test"


class Server:
    def __init__(self, model, folder, settings="", *options):
        self.model, self.output = str(model), folder / "served"
        (folder / "serve.yaml").write_text("{}")
        given = (
            f"model.path={model} output={self.output} model.dtype=float32 data.max_length=448 rollout.max_new_tokens=64"
        )
        self._arguments = "serve", folder / "serve.yaml", *overrides(f"{given} {settings}"), "--port=0", *options

    def start(self):
        self.command = Command(*self._arguments, MCORE_RL_API_KEY=KEY)
        self.command.until(lambda: "TINKER_BASE_URL" in self.command.output)
        self.address = re.search(r"TINKER_BASE_URL=(\S+)", self.command.output)[1]
        assert self.address.startswith("http://127.0.0.1:") and KEY not in self.command.output
        os.environ["TINKER_BASE_URL"] = self.address

    def client(self):
        return tinker.ServiceClient(base_url=self.address, api_key=KEY)

    @contextmanager
    def running(self):
        # The client's default address is its makers' service, and it sends telemetry.
        with patch.dict(os.environ, TINKER_BASE_URL="http://127.0.0.1:1", TINKER_TELEMETRY="0", TINKER_API_KEY=KEY):
            self.start()
            create = InternalClientHolder.__init__
            made = patch.object(InternalClientHolder, "__init__", autospec=True, side_effect=create)
            try:
                with made as clients:
                    yield self
            finally:
                for call in clients.call_args_list:  # or their heartbeats would go on into other tests
                    call.args[0].close()
                self.command.process.terminate()
                self.command.finish(143)
        assert not self.command.survivors() and self.command.listening <= {"127.0.0.1", "::ffff:127.0.0.1"}

    def folder(self, path):
        return self.output / path.removeprefix("tinker://")


def datum(tokens, **inputs):
    tensors = {
        name: tinker.TensorData.from_numpy(np.asarray(values, np.int64 if name == "target_tokens" else np.float32))
        for name, values in inputs.items()
    }
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(list(map(int, tokens))), loss_fn_inputs=tensors)


def text_batch(seed=0, lengths=(70, 33, 1)):
    """Its targets are not the next tokens."""
    random = np.random.default_rng(seed)
    return [
        datum(random.integers(256, size=n), target_tokens=random.integers(256, size=n), weights=random.random(n))
        for n in lengths
    ]


def logprobs_of(result):
    return np.concatenate([one["logprobs"].to_numpy().ravel() for one in result.loss_fn_outputs])
