"""Reading a tensor in pieces, against the safetensors library."""

import os

import pytest
import torch
from safetensors.torch import save_file

from mcore_rl.bridges.errors import BridgeError
from mcore_rl.bridges.tensor_files import PIECE_BYTES, TensorReader


def test_a_tensor_of_several_pieces_is_read_whole_or_refused(tmp_path):
    values = torch.arange(PIECE_BYTES // 8 * 3 + 5)
    save_file({"first": torch.ones(3), "values": values, "empty": torch.ones(0)}, path := tmp_path / "one.safetensors")
    reader = TensorReader([path])
    assert torch.equal(reader.read("values"), values)
    assert torch.equal(reader.read("values", 7, len(values) - 9), values[7:-2])
    assert reader.read("empty").numel() == 0
    os.truncate(path, 2 * PIECE_BYTES)
    with pytest.raises(BridgeError, match="ends inside values"):
        reader.read("values")
