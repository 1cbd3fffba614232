"""Images as data sets have them, from a row to the tokens that are trained on."""

import base64
import http.server
import io
import json
import pickle
import threading
from functools import partial
from pathlib import Path

import datasets
import PIL.Image
import pyarrow.parquet
import pytest

from forge_rl.algorithms.datum import supervised_data
from forge_rl.algorithms.supervised import SftLoss
from forge_rl.commands.preview import preview
from forge_rl.config.from_python import config_from
from forge_rl.errors import RunError, SetupError
from forge_rl.images import Image, images_in
from forge_rl.models.image_processor import ImageProcessor
from forge_rl.recipe import resolve
from forge_rl.session import Session
from tests import tiny
from tests.chat import processors
from tests.chat.processors import picture

RED = picture("red")
BLUE = picture("blue", (8, 8))
RED_URL = Image.of(RED).data_url()
SFT = {"algorithm": {"name": "sft"}, "rewards": None, "rollout": None}
DPO = SFT | {"algorithm": {"name": "dpo"}}


def says(content, role="user"):
    return {"role": role, "content": content}


def numbered(index):
    return {"type": "image", "index": index, "text": None}


def pil(data):
    return PIL.Image.open(io.BytesIO(data))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return processors.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def configure(folder, write):
    """Makes a recipe of rows, which are written beside red.png and blue.png, or of other `data`."""
    write(RED, "red.png")
    write(BLUE, "blue.png")

    def configure(written=None, data=(), model=folder, **sections):
        source = {"task": None, "shuffle": False} | ({"path": write(written)} if written else {})
        return config_from(tiny.recipe(model, data=source | dict(data), **sections))

    return configure


@pytest.fixture
def start(configure):
    def start(*arguments, **sections):
        with Session(resolve(configure(*arguments, **sections))) as session:
            session.tasks  # noqa: B018
        return session

    return start


def shown(session, ids=None, images=None):
    """Return each row's prompt as the model reads it, with the colour of each image in its place."""
    if ids is None:
        prompts = session.tasks[0].examples.streams[0].first(20)
        return [shown(session, each.token_ids, each.images).removeprefix("user: ") for each in prompts]
    text = session.renderers.by_set["data"].template.decode(ids)
    for image in images_in(ids, images):
        tokens = len(session.images.expand(image))
        colour = {(255, 0, 0): "[red]", (0, 0, 255): "[blue]"}[image.pixels().getpixel((0, 0))]
        text = text.replace(f"<|vision_start|><image: {tokens} tokens>", colour, 1)
    return text.removesuffix("<|endoftext|>assistant: ").replace("<|endoftext|>", "|")


def test_each_layout_shows_its_images_in_their_places(start, tmp_path):
    text = {"type": "text", "text": "Q"}
    both = ["red.png", "blue.png"]
    layouts = {
        "[red]Q": {"prompt": "Q", "image": "red.png"},
        "[blue][red]Q": {"prompt": [says("Q")], "images": [str(tmp_path / "blue.png"), RED_URL]},
        "Q[red]": {"prompt": [says([text, {"type": "image"}])], "image": base64.b64encode(RED).decode()},
        "A [red] B [blue]": {"prompt": "A <image> B <image>", "images": ["red.png", {"path": "blue.png"}]},
        "[red]QQ": {"prompt": [says([{"type": "image_url", "image_url": {"url": RED_URL}}, text, text])]},
        "[blue]Q": {"prompt": [says([{"type": "image", "image": f"file://{tmp_path}/blue.png"}, text])]},
        "Q[blue]": {"prompt": [says("Q<image>") | {"images": ["blue.png"]}]},
        "[blue]Q[red]": {"prompt": [says([numbered(1), text, numbered(0)])], "images": both},
        "[red]Q[blue]": {"prompt": [says([numbered(0), text, numbered(0)])], "images": both},
        "[red]": {"prompt": "", "image": "red.png"},
        "Q": {"prompt": "Q", "file_name": "red.png"},
        "Is <image> a tag?": {"prompt": "Is <image> a tag?", "images": []},
    }
    assert shown(start(list(layouts.values()))) == list(layouts)


@pytest.mark.parametrize(
    ("template", "with_image", "without"),
    [
        ("Solve: {q}", "[red]Solve: Q", "Solve: Q"),
        ("{q}\n<image>", "Q\n[red]", "Q\n"),
        ("See {picture}. {q}", "See [red]. Q", "See . Q"),
    ],
)
def test_a_prompt_template_places_images(start, template, with_image, without):
    rows = [{"q": "Q", "picture": []}, {"q": "Q", "picture": ["red.png"]}]
    assert shown(start(rows, {"prompt_template": template, "image_field": "picture"})) == [
        without,
        with_image,
    ]


def test_parquet_data_sets_and_python_give_images(start, tmp_path, write):
    write(RED, "folder/train/a.png")
    write([{"prompt": "Q", "file_name": "a.png"}], "folder/train/metadata.jsonl")
    assert shown(start(None, {"path": tmp_path / "folder"})) == ["[red]Q"]
    verl = [{"prompt": [says("<image>Q")], "images": [{"bytes": RED, "path": None}]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(verl), tmp_path / "train.parquet")
    rows = [{"prompt": "Q", "images": [pil(RED)]}]
    dataset = datasets.Dataset.from_list(rows)
    dataset.save_to_disk(tmp_path / "saved")
    for data in (
        {"path": tmp_path / "train.parquet"},
        {"path": tmp_path / "saved"},
        {"rows": rows},
        {"rows": dataset},
    ):
        session = start(None, data)
        assert shown(session) == ["[red]Q"]
        prompt = session.tasks[0].examples.batch(1)[0]
        assert (prompt.text, prompt.row["images"]) == ("Q", list(prompt.images))
    assert hasattr(dataset[0]["images"][0], "getpixel")


def test_sft_and_dpo_carry_the_images_of_each_sequence(start):
    def data_of(row, method):
        session = start([row], **method)
        data = supervised_data(session.tasks[0].examples.streams[0].first(1), SftLoss())
        return [shown(session, [*each.prompt, *each.tokens.ids], each.images) for each in data]

    later = [says("A", "assistant"), says("<image>R"), says("B", "assistant")]
    both = {"images": ["red.png", "blue.png"]}
    whole = "user: [red]Q|assistant: A|user: [blue]R|assistant: B|"
    assert data_of({"messages": [says("<image>Q"), *later]} | both, SFT) == [whole]
    pair = {"prompt": "<image>Q", "chosen": later, "rejected": "C"} | both
    assert data_of(pair, DPO) == [whole, "user: [red]Q|assistant: C|"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "gone.png"}, "'gone.png' cannot be used: there is no such file"),
        ({"image": "cut.jpg"}, "'cut.jpg' cannot be used: the image is broken"),
        ({"image": "data.jsonl"}, "in none of the formats"),
        ({"image": "huge.png"}, "has 9000 x 9000 pixels"),
        ({"image": "data:image/png;base64,?"}, "not valid base64"),
        ({"images": [None, "red.png"]}, "an entry gives no image"),
        ({"prompt": "<image><image>", "image": "red.png"}, "places for 2 images .* gives 1"),
        ({"prompt": [says([{"type": "image"}])]}, "places for 1 images .* gives 0"),
        ({"prompt": "<image>\nQ"}, "has <image>, but no image"),
        ({"photo": "red.png"}, "set `image_field: photo`"),
        ({"image": "red.png", "rejected_images": ["blue.png"]}, "'rejected_images' .* from one column"),
        ({"image": "red.png", "image_path": "blue.png"}, "'image_path' .* from one column"),
        ({"videos": ["a.mp4"]}, "holds sound or video"),
        ({"prompt": "<img>red.png</img>Q"}, "names a file within <img>"),
        ({"prompt": "<bbox>?", "image": "red.png", "objects": {"bbox": [[1, 2]]}}, "would not fill <bbox>"),
    ],
)
def test_a_faulty_row_is_refused_by_its_line(start, write, row, cause):
    write(picture(size=(64, 64), kind="JPEG")[:-20], "cut.jpg")
    if "huge.png" in row.values():
        write(picture(0, (9000, 9000), mode="1"), "huge.png")
    with pytest.raises(SetupError, match=rf"data.jsonl:2.*{cause}"):
        start([{"prompt": "Q", "image": "red.png"}, {"prompt": "Q"} | row])


@pytest.mark.parametrize("cell", ["red.png", [RED_URL], RED, {"bytes": RED, "path": None}])
def test_a_set_whose_only_images_are_in_a_column_of_another_name_is_refused(
    start, cell, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": "P", "figure": None}, {"prompt": "Q", "figure": cell}]
    with pytest.raises(SetupError, match="set `image_field: figure`"):
        start(None, {"rows": rows})
    assert shown(start(None, {"rows": rows, "image_field": "figure"})) == ["P", "[red]Q"]
    assert shown(start(None, {"rows": rows, "ignore_columns": ["figure"]})) == ["P", "Q"]


def test_a_set_whose_only_images_are_nested_in_a_column_is_refused(start):
    rows = [{"prompt": "Q", "extra_info": {"index": 0, "figures": ["red.png"]}}]
    with pytest.raises(SetupError, match="'extra_info' would not reach the model"):
        start(rows)
    assert shown(start(rows, {"image_field": "extra_info.figures"})) == ["[red]Q"]


@pytest.mark.parametrize("prompt", ["<image>Q", "Is <image> red?", [says("Q\n<image>")]])
def test_a_model_without_images_refuses_a_tag_whose_image_is_nested_in_a_column(start, prompt, folder_of):
    rows = [{"prompt": prompt, "extra_info": {"index": 0, "figures": ["red.png"]}}]
    with pytest.raises(SetupError, match=r"data\.jsonl:1: the column 'extra_info' holds an image for"):
        start(rows, model=folder_of())
    assert start(rows, {"ignore_columns": ["extra_info"]}, model=folder_of()).images is None


def test_a_model_without_images_takes_text_that_only_has_the_word(start, folder_of):
    about_markup = ["Use no <image> element.", "Explain `<image>`.", "<image>\n</image>", '<image href="a"/>']
    rows = [{"prompt": text, "extra_info": {"target": "red.png"}} for text in [*about_markup, "Draw."]]
    rows.append({"prompt": "<image>\nQ", "extra_info": {"target": "a circle"}})
    assert len(start(rows, model=folder_of()).tasks[0].examples) == len(rows)


def test_a_set_with_tags_and_no_column_of_images_is_refused(start):
    rows = [{"prompt": "<image>\nQ"}]
    with pytest.raises(SetupError, match=r"data\.jsonl:1 has <image>, but the set has no column"):
        start(rows)
    assert shown(start(rows, {"ignore_columns": ["images"]})) == ["<image>\nQ"]


def test_a_held_images_former_path_is_no_second_image(start):
    assert shown(start([{"prompt": "Q", "image": RED_URL, "image_path": "coco/1.jpg"}])) == ["[red]Q"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [says("Draw."), says("<image>", "assistant")]}, "in a turn of the assistant"),
        ({"text": "A cat"}, "no prompt to show that in"),
    ],
)
def test_sft_refuses_an_image_that_no_prompt_shows(start, row, cause):
    with pytest.raises(SetupError, match=cause):
        start([row | {"image": "red.png"}], **SFT)


def test_a_url_is_fetched_only_if_the_recipe_allows_it(start, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    asked = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        rows = [{"prompt": "Q", "image": f"http://127.0.0.1:{server.server_port}/red.png"}]
        with pytest.raises(SetupError, match=r"set `data.image_urls: true`"):
            start(rows)
        assert not asked
        assert shown(start(rows, {"image_urls": True})) == ["[red]Q"]
        server.shutdown()


def test_pixels_are_as_a_viewer_shows_them():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    for kind in "JPEG", "PNG", "TIFF", "WEBP":
        turned = Image.of(picture(kind=kind, exif=exif))
        assert turned.size == turned.pixels().size == Image.of(turned.data_url()).size == (8, 16)
    clear = [
        picture((0, 0, 0, 0), mode="RGBA"),
        picture(0, mode="P", transparency=0),
        picture((0, 0), mode="LA"),
    ]
    assert {Image.of(each).pixels().getpixel((0, 0)) for each in clear} == {(255, 255, 255)}
    assert Image.of(picture(257 * 100, mode="I;16")).pixels().getpixel((0, 0)) == (100, 100, 100)


def test_rows_that_differ_only_in_their_images_are_different_rows(start, write):
    rows = [{"prompt": "Q", "image": name} for name in ("red.png", "blue.png")]
    write(BLUE, "copy.png")
    held = {"path": write([{"prompt": "Q", "image": "copy.png"}, {"prompt": "Q"}], "test.jsonl")}
    assert shown(start(rows, eval={"sets": {"test": held}})) == ["[red]Q"]


def test_a_changed_file_is_noticed(start, write):
    rows = [{"prompt": "Q", "image": "red.png"}]
    before = start(rows).tasks[0].examples
    (image,) = before.batch(1)[0].images
    assert isinstance(image.source, Path)  # no file is held, or copied into the table
    assert pickle.loads(pickle.dumps(image)).source == RED
    assert start(rows).tasks[0].examples.rows_digest() == before.rows_digest()
    write(picture("green"), "red.png")
    assert start(rows).tasks[0].examples.rows_digest() != before.rows_digest()
    with pytest.raises(RunError, match=r"red\.png has changed"):
        image.pixels()


def test_lengths_count_an_images_tokens_without_its_pixels(start, write, monkeypatch):
    for width in range(62, 66):
        write(picture(size=(width, 64)), f"{width}.png")
    rows = [{"prompt": "Q", "image": f"{name}.png"} for name in ("red", 62, 63, 64, 65)]
    monkeypatch.setattr(Image, "pixels", None)
    session = start(rows)
    assert len(session.images._expansions) == 2
    examples = session.tasks[0].examples
    assert examples.longest == max(len(each.token_ids) for each in examples.streams[0].first(5))
    with pytest.raises(SetupError, match="fewer tokens in processor_kwargs"):
        start(rows, {"max_prompt_tokens": 40})
    assert (
        len(start(rows, {"max_prompt_tokens": 40}, processor_kwargs={"max_pixels": 256}).tasks[0].examples)
        == 5
    )


def test_a_run_without_images_loads_no_processor(start, folder_of, monkeypatch):
    monkeypatch.setattr(ImageProcessor, "_load", None)
    session = start([{"prompt": "An <image> tag", "image": 7}])
    assert session.images is None
    with pytest.raises(RunError, match=r"episodes\.images: true"):
        session.renderers.by_set["data"].check_images()
    with pytest.raises(SetupError, match="No row or episode has an image"):
        start([{"prompt": "Q"}], processor_kwargs={"max_pixels": 256})
    with pytest.raises(SetupError, match="cannot be shown"):
        start([{"prompt": "Q", "image": "red.png"}], model=folder_of())


@pytest.mark.parametrize(
    ("reply", "setting", "has_images"),
    [("text", None, False), ("screenshot", None, True), ("screenshot", False, False)],
)
def test_an_environments_code_says_whether_it_shows_images(start, write, reply, setting, has_images):
    code = f"class Game:\n    def reset(self, row, seed): pass\n    def step(self, said): return {reply}(), 0"
    episodes = {"environment": f"{write(code, 'game.py')}:Game", "images": setting}
    assert (start([{"prompt": "Q"}], episodes=episodes).images is not None) == has_images


def test_preview_lists_and_draws_images(configure, tmp_path, capsys, monkeypatch):
    config = configure([{"prompt": "Q", "image": "red.png"}])
    preview(config, 1, as_json=True)
    facts = json.loads(capsys.readouterr().out)
    assert facts["sets"]["data"]["columns"]["image"] == "images"
    assert facts["rows"][0]["images"][0]["digest"] == Image.of(RED).digest
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLORTERM": "truecolor"}.items():
        monkeypatch.setenv(name, value)
    preview(config, 1)
    printed = capsys.readouterr().out
    assert "<image: 2 tokens>Q" in printed and f"Image 1: {tmp_path}/red.png, 16 x 8 pixels" in printed
    assert "48;2;255;0;0m\N{UPPER HALF BLOCK}" in printed
