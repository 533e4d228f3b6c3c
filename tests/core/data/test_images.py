"""Images in requests: where they may lie, and what happens to those that cannot be used."""

import json

import pytest

from kiln.core.checkpoint.tokenizer import read_tokenizer
from kiln.core.data.rendering import NO_MEDIA, NOT_FETCHED, Renderer
from kiln.core.data.rows import read_rows
from kiln.core.data.samples import Samples
from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from kiln.core.errors import InputError
from support.tiny_towers import asking_about, data_url, picture

TEXT = "What is this?"
SPELLINGS = {
    "a file": asking_about("images/cat.png"),
    "a path, as trainers write it": {
        "messages": [{"role": "user", "content": [{"type": "image", "image": "images/cat.png"}, {"text": TEXT}]}]
    },
    "responses": {
        "model": "m",
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": data_url()}, {"text": TEXT}]},
        ],
    },
    "anthropic": {
        "anthropic_version": "1",
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data_url()[22:]}},
                    {"type": "text", "text": TEXT},
                ],
            }
        ],
    },
}


@pytest.fixture
def draw(tiny_source, tmp_path):
    (tmp_path / "data" / "images").mkdir(parents=True)
    for file in ("data/images/cat.png", "private.png"):
        (tmp_path / file).write_bytes(picture())

    def draw(*records, family="idefics3", max_tokens=200, **options):
        (log := tmp_path / "data" / "log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        tokenizer = read_tokenizer(tiny_source(family), family)
        return draw_samples(resolve_source(str(log)), tokenizer, count=9, max_tokens=max_tokens, **options)

    return draw


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_sample(spelling, draw):
    expected = draw(asking_about(data_url()))
    assert expected.with_images == 1 and draw(SPELLINGS[spelling]).fingerprint() == expected.fingerprint()


@pytest.mark.parametrize(
    "address", ["http://127.0.0.1:9/cat.png", "../private.png", "{folder}/private.png", "link.png"]
)
def test_nothing_is_fetched_or_read_from_outside_the_datas_folder(address, draw, tmp_path):
    (tmp_path / "data" / "link.png").symlink_to(tmp_path / "private.png")
    drawn = draw(asking_about(address.format(folder=tmp_path)))
    assert (drawn.with_images, drawn.departures) == (0, [NOT_FETCHED]) and TEXT in drawn.example


def test_a_text_model_leaves_them_out_and_says_so(draw):
    drawn = draw(asking_about(data_url()), family="llama")
    assert (drawn.with_images, drawn.departures) == (0, [NO_MEDIA])


def test_one_question_about_several_images_is_several_rows(draw):
    records = [asking_about(data_url(seed)) for seed in range(3)]
    calibration = draw(records[0])
    held_out = draw(*records, exclude=calibration, held_out_budget=9)
    assert held_out.used == held_out.with_images == 2
    assert {json.dumps(chat.pictured.request["messages"]) for chat in held_out.chats.values()} == {
        json.dumps(record["messages"]) for record in records[1:]
    }
    assert calibration.fingerprint() != draw(records[1]).fingerprint()


def test_a_prompt_is_never_cut_through_its_images(draw):
    assert draw(asking_about(data_url()), max_tokens=8).tokens == draw(asking_about(data_url())).tokens


def test_a_damaged_image_costs_only_its_row(draw):
    damaged = asking_about(data_url()[:200])
    assert (drawn := draw(damaged, asking_about(data_url()))).used == 1 and drawn.skipped == 1
    with pytest.raises(InputError, match="line 1: it has an image that is damaged"):
        draw(damaged)


def test_saved_samples_keep_their_images_and_know_when_a_file_has_changed(draw, tmp_path):
    (drawn := draw(asking_about("images/cat.png"))).save(tmp_path / "samples.json")
    loaded = Samples.load(tmp_path / "samples.json")
    assert loaded.sequences[0].images == drawn.sequences[0].images == (data_url(),) and not loaded.is_stale
    (tmp_path / "data" / "images" / "cat.png").write_bytes(picture(1))
    assert loaded.is_stale


def test_the_processors_template_comes_before_the_tokenizers(own_source):
    folder = own_source("idefics3")
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": (folder / "chat_template.jinja").read_text()})
    )
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    assert Renderer(read_tokenizer(folder, "")).tokens(*read_rows(asking_about(data_url()))).images == (data_url(),)
