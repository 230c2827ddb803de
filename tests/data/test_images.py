import base64
import io
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mcore_rl.data.dataset import load_chats, load_prompts
from mcore_rl.data.images import ImageReader
from mcore_rl.data.renderer import Renderer
from mcore_rl.data.sample import ImageSpan, Sample
from mcore_rl.errors import UserError
from mcore_rl.recipe.schema import DataConfig
from mcore_rl.toy.model import write_toy
from mcore_rl.toy.tokenizer import TOKEN_IDS
from mcore_rl.utils.hugging_face import quiet_transformers

PAD = TOKEN_IDS["<|image_pad|>"]
IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(70, 100, 3), dtype="u1"))
IMAGE.save(buffer := io.BytesIO(), "PNG")
PNG = buffer.getvalue()
URL = "data:image/png;base64," + base64.b64encode(PNG).decode()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("model"))


@pytest.fixture
def load(model, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)

    def load(row, name="rows.jsonl", read=load_chats, **settings):
        if name.endswith("parquet"):
            pq.write_table(pa.Table.from_pylist([row]), tmp_path / name)
        else:
            (tmp_path / name).write_text(json.dumps(row) + "\n")
        data = DataConfig(cache_dir=str(tmp_path / "cache"), **settings)
        return read(str(tmp_path / name), Renderer.load(model, data), data)[0]

    return load


def chat(content, **columns):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "Noise"}], **columns}


def parts(image):
    return [{"type": "text", "text": "See "}, image, {"type": "text", "text": "now"}]


@pytest.mark.parametrize(("stored", "named"), [("\u00e9.png", "e\u0301.png"), ("e\u0301.png", "\u00e9.png")])
def test_a_file_is_found_however_its_accents_are_spelt(load, tmp_path, stored, named):
    (tmp_path / stored).write_bytes(PNG)
    (sample,) = load(chat("<image>", images=[named]))
    assert sample.images[0].source == str(tmp_path / stored)


def test_positions_are_per_sample():
    """The trainer's own positions are compared with transformers' in test_vision.py."""
    sample = Sample(np.zeros(6), np.zeros(6), images=[ImageSpan("", 1, 2, 2)])
    assert sample.positions().tolist() == [[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (chat(parts({"type": "image", "image": "a.png"})), "rows.jsonl"),
        (chat(parts({"type": "image_url", "image_url": {"url": URL}})), "rows.jsonl"),
        (chat(parts({"type": "image"}), images=["a.png"]), "rows.jsonl"),
        (chat("See <image>now", images=[URL]), "rows.jsonl"),
        (chat("See <image>now", images=[{"bytes": PNG, "path": "gone.png"}]), "rows.parquet"),
        ({"question": "See <image>now", "answer": "Noise", "image": PNG}, "rows.parquet"),
    ],
)
def test_every_form_gives_what_the_models_processor_gives(load, model, row, name):
    (sample,) = load(row, name)
    processor = quiet_transformers().AutoProcessor.from_pretrained(model)
    text = processor.apply_chat_template(chat(parts({"type": "image"}))["messages"], tokenize=False)
    expected = processor(text=[text], images=[IMAGE], return_tensors="pt")
    assert sample.tokens.tolist() == expected["input_ids"][0, : len(sample)].tolist()
    assert [(one.start, one.rows, one.columns) for one in sample.images] == [(sample.tokens.tolist().index(PAD), 2, 3)]
    assert ImageReader(model, 2**20).patches(sample.images)[0].equal(expected["pixel_values"])
    assert not sample.loss_mask[sample.tokens == PAD].any()


def test_prompts_tool_results_and_the_pixel_limit(load):
    row = chat("<image>", images=["a.png", URL])
    row["messages"] += [{"role": "tool", "content": "<image>"}, {"role": "assistant", "content": "More"}]
    assert [one.size for one in load(row, max_pixels=4096)[-1].images] == [2, 2]
    prompt = load(row, read=load_prompts)
    assert prompt.tokens.count(PAD) == sum(one.size for one in prompt.images) == 12


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("<image>", images=["b.png"]), "b.png.*No such file"),
        (chat("<image>", images=["rows.jsonl"]), "it is no image"),
        (chat("<image>", images=[URL[:202]]), "truncated"),
        (chat("<image><image>", images=["a.png"]), "1 images, but 2 places"),
        (chat("Nothing", images=["a.png"]), "1 images, but 0 places"),
        (chat(parts({"type": "image"})), "0 images, but 1 places"),
        (chat("<image>", images=["http://127.0.0.1:9/a.png"]), "data.fetch_images"),
        (chat(parts({"type": "video", "video": "a.mp4"})), "video and audio are not supported"),
    ],
)
def test_a_bad_image_names_its_row(load, row, message):
    with pytest.raises(UserError, match=f"(?s)rows.jsonl, line 1.*{message}"):
        load(row)


def test_a_url_is_fetched_when_allowed(load, tmp_path):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        (sample,) = load(chat("<image>", images=[f"http://127.0.0.1:{server.server_port}/a.png"]), fetch_images=True)
    assert sample.images[0].size == 6


def test_the_cache_follows_the_image_files(load, tmp_path):
    row = chat("<image>", images=["b.png"])
    with pytest.raises(UserError):
        load(row)
    for side in (1, 2):
        IMAGE.resize((32 * side, 32 * side)).save(tmp_path / "b.png")
        assert load(row)[0].images[0].size == side * side


@pytest.mark.parametrize("side", ["left", "middle"])
def test_no_cut_goes_through_an_image(load, side):
    row, seen = chat("<image>between<image>", images=["a.png"] * 2), set()
    for limit in range(14, len(load(row)[0]) + 1):
        (sample,) = load(row, overlong=side, max_length=limit)
        places = [one.start + offset for one in sample.images for offset in range(6)]
        assert np.flatnonzero(sample.tokens == PAD).tolist() == places
        assert len(sample) <= limit
        seen.add(len(sample.images))
    assert seen == {0, 1, 2}


def test_an_answer_may_mention_the_image_marker(load, model):
    row = {"prompt": "<image>How is it marked?", "completion": "By <image>.", "images": ["a.png"]}
    (sample,) = load(row)
    assert len(sample.images) == 1
    assert Renderer.load(model, DataConfig()).decode(sample.tokens[sample.loss_mask]) == "By <image>."
