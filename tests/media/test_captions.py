"""Captions and titles, found in the stored picture by comparing it with the text drawn alone."""

import functools
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from PIL import Image, ImageDraw, ImageFont

import distlog
from distlog.media import lettering
from tests.support.logs import quiet
from tests.support.pictures import gif, pixels

DEJAVU = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")


def places_of(text, picture, font=None):
    """Each (row, column) at which the whole text stands."""
    sheet = Image.new("L", (2000, 100))
    ImageDraw.Draw(sheet).text((1, 0), text, fill=255, font=font or ImageFont.load_default(11))
    ink, grey = np.array(sheet.crop(sheet.getbbox())), np.atleast_3d(picture)[..., 0]
    if ink.shape[1] > grey.shape[1]:
        return []
    windows = np.lib.stride_tricks.sliding_window_view(grey, ink.shape)
    likely = np.argwhere(windows[(..., *np.unravel_index(ink.argmax(), ink.shape))] == ink.max())
    return [tuple(place) for place in likely if (windows[tuple(place)] == ink).all()]


@pytest.fixture
def shown(tmp_path):
    def show(*sizes, **options):
        batches = [torch.full(size, 0.4) for size in sizes]
        return pixels(distlog.save_images(tmp_path / "a.png", *batches, **options))

    return show


@pytest.mark.parametrize("scale", [None, 1])
@pytest.mark.parametrize(
    ("caption", "size"),
    [("t=1000", (28, 28)), ("loss=0.1234", (32, 32)), ("t=1000", (1, 1)), ("t=1000", (300, 2))],
)
def test_a_caption_is_whole_under_a_small_image(shown, caption, size, scale):
    picture = shown((2, 1, *size), captions=[caption] * 2, scale=scale, layout="b c h w")
    assert len(places_of(caption, picture)) == 2
    assert places_of(caption + "0", picture) == []


def test_a_caption_that_fits_leaves_the_image_at_its_size(shown):
    picture = shown((64, 64), captions=["rank 0"])
    assert (picture.shape, len(places_of("rank 0", picture))) == ((79, 64), 1)


def test_long_captions_wrap_and_a_cut_is_marked(shown):
    words = [f"word{chr(letter)}" for letter in range(65, 91)] * 2
    picture = shown((32, 32), captions=" ".join([*words[:-1], "\nlast"]))
    assert places_of("...", picture) == []
    alone = shown((256, 256), captions=" ".join(words[:-1]) + " last")
    assert (picture == alone).all() and picture[-13:].max() > 200
    unbroken = shown((32, 32), captions="X" * 300)
    assert len(places_of("X" * 20, unbroken)) > 100 and places_of("...", unbroken) == []
    for endless in ("word " * 100_000, "x" * 100_000):
        assert len(places_of("...", shown((32, 32), captions=endless)[-15:])) == 1


def test_letters_grow_with_a_large_image(shown):
    band = shown((1200, 1200), captions="t=1000")[1200:]
    assert len(places_of("t=1000", band, ImageFont.load_default(30))) == 1


def test_titles_stand_over_their_batches(shown, tmp_path):
    size, titles = (4, 1, 80, 80), ["input", "output"]
    picture = shown(size, size, titles=titles, columns=1)
    [(top, left)], [(_, right)] = (places_of(title, picture) for title in titles)
    assert top < 13 and left < 80 < right
    clip = torch.linspace(0, 1, 5).view(5, 1, 1, 1).expand(5, 1, 8, 8)
    frames = gif(distlog.save_video(tmp_path / "a.gif", clip, clip, titles=titles, captions="t=9"))[
        0
    ]
    assert {len(places_of(text, f)) for f in frames for text in [*titles, "t=9"]} == {1}


@pytest.mark.parametrize("caption", ["café naïve Straße", "Привет, мир", "Ωμέγα → ∞"])
def test_other_alphabets(shown, caption):
    picture = shown((200, 200), captions=caption)
    assert len(places_of(caption, picture, ImageFont.truetype(str(DEJAVU), 11))) == 1


@pytest.fixture
def only_fonts_in(tmp_path, monkeypatch):
    monkeypatch.setattr(lettering, "_FOLDERS", [str(tmp_path)])
    monkeypatch.setattr(lettering, "_useful", {})
    monkeypatch.setattr(lettering, "_absent", set())
    for cached in ("file_with", "_installed"):
        monkeypatch.setattr(
            lettering, cached, functools.cache(getattr(lettering, cached).__wrapped__)
        )
    return tmp_path


def write_font(path, character):
    """A font whose only character is a triangle."""
    pen, builder = TTGlyphPen(None), FontBuilder(1000, isTTF=True)
    pen.moveTo((0, 0))
    pen.lineTo((400, 800))
    pen.lineTo((900, 0))
    pen.closePath()
    builder.setupGlyphOrder([".notdef", "it"])
    builder.setupCharacterMap({ord(character): "it"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "it": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "it": (1000, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Triangle", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


def test_any_installed_font_is_used_and_a_missing_one_is_named(only_fonts_in, tmp_path):
    write_font(only_fonts_in / "any name.ttf", "猫")
    (only_fonts_in / "broken.ttf").write_text("not a font")
    memory = distlog.sinks.Memory()
    with quiet(tmp_path / "run", sinks=memory, timeout=120) as log:
        log.images("found", torch.ones(64, 64), captions="猫 cat")
        log.heatmap("labels", torch.ones(1, 1), x_labels="猫")
        log.images("missing", torch.ones(64, 64), captions="犬")
    found, _, missing = distlog.read(tmp_path / "run").events
    font = ImageFont.truetype(str(only_fonts_in / "any name.ttf"), 11)
    assert len(places_of("猫", pixels(found.path), font)) == 1
    assert (found.captions, missing.captions) == (("猫 cat",), ("犬",))
    [warning] = [r.text for r in memory.records if isinstance(r, distlog.sinks.Message)]
    assert "'missing': no installed font has '犬'" in warning
