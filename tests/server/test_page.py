"""The page, in headless Chromium."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

import deixis
from deixis.core.masks import Rle
from tests import tiny
from tests.browser import visit
from tests.server.serving import BlockingModel, encode_image, start_server

GIVE_FILE = """([kind, bytes]) => {
    const files = new DataTransfer();
    files.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
    document.dispatchEvent(kind === "drop"
        ? new DragEvent(kind, { dataTransfer: files })
        : new ClipboardEvent(kind, { clipboardData: files }));
}"""


def upload(page, content=None, name="photo.png", kind="image/png"):
    expect(page.locator("main")).to_be_visible()
    page.set_input_files(
        "#file", {"name": name, "mimeType": kind, "buffer": content or encode_image()}
    )


def test_a_photo_gives_boxes_and_the_threshold_needs_no_request(browser):
    with start_server("grounding-dino") as client, visit(browser, client.server.url) as page:
        found = client.server.model.detect(tiny.photo(), ["<b>x</b>"], 0.05)
        expect(page.locator("#tasks label")).to_have_text(["Labels", "Caption", "Phrase"])
        page.fill("#text", "<b>x</b>")
        upload(page)
        boxes = page.locator(".box:visible")
        expect(boxes).to_have_count(int((found.scores >= 0.3).sum()))
        expect(page.locator("#list bdi").first).to_have_text("<b>x</b>")
        expect(boxes.last).to_contain_text("<b>x</b>")
        expect(page.locator("b")).to_have_count(0)

        photo, best = page.locator("#photo").bounding_box(), boxes.last.bounding_box()
        corner = np.array([best["x"] - photo["x"], best["y"] - photo["y"]])
        drawn = np.concatenate([corner, corner + np.array([best["width"], best["height"]])])
        assert drawn * 150 / photo["width"] == pytest.approx(found.boxes[0], abs=0.5)

        asked, middle = len(page.asked), round(float(np.median(found.scores)), 2)
        above = int((found.scores >= middle).sum())
        assert 0 < above < len(found)
        for threshold, count in ((1, 0), (0.05, len(found)), (middle, above)):
            page.fill("#threshold", str(threshold))
            expect(boxes).to_have_count(count)
        assert len(page.asked) == asked

        with page.expect_download() as download:
            page.click("#download")
        assert download.value.suggested_filename == "photo.json"
        saved = json.loads(download.value.path().read_text())
        assert saved["detections"] == found[:above].to_dict()["detections"]


def test_hover_highlights_boxes_and_ask_shows_answer(browser):
    text = "🙂 a cat on a <i>mat</i>"
    with start_server("mdetr-clevr") as client, visit(browser, client.server.url) as page:
        model = client.server.model
        page.get_by_text("Caption", exact=True).click()
        page.fill("#text", text)
        upload(page)
        expect(page.locator("#caption")).to_have_text(text)
        found = model.ground(tiny.photo(), text)
        start, end = min(span for spans in found.spans for span in spans)
        expect(page.locator("mark").first).to_have_text(text[start:end])
        page.locator("mark").first.hover()
        expect(page.locator(".box.lit")).to_have_count(sum((start, end) in x for x in found.spans))
        page.hover("h1")
        expect(page.locator(".lit")).to_have_count(0)

        page.get_by_text("Question", exact=True).click()
        page.fill("#text", "how many?")
        page.press("#text", "Enter")
        expect(page.locator("#answer strong")).to_have_text(
            model.ask(tiny.photo(), "how many?").text
        )


def test_masks_are_drawn_pixel_for_pixel(browser):
    mask = np.random.default_rng(0).random((5, 7)) > 0.4
    mask[:, 2:4] = True  # a run over several columns
    with start_server("detr-dc5-panoptic") as client, visit(browser, client.server.url) as page:
        expect(page.locator("#tasks")).to_be_hidden()
        upload(
            page, encode_image(format="TIFF"), "a.tif", "image/tiff"
        )  # which Chromium cannot show
        page.fill("#threshold", "0.15")
        expect(page.locator("#masks path[d]").first).to_be_attached()
        inside = page.evaluate(
            """(mask) => {
                const pen = html("canvas").getContext("2d"), path = new Path2D(buildMaskPath(mask));
                return Array.from({ length: 35 },
                    (_, i) => pen.isPointInPath(path, i % 7 + 0.5, Math.floor(i / 7) + 0.5));
            }""",
            Rle.encode(mask).to_coco(compressed=False),
        )
    assert inside == mask.ravel().tolist()


@pytest.mark.parametrize("kind", ["drop", "paste"])
def test_waiting_and_errors_are_shown(browser, kind):
    model = BlockingModel()
    with start_server(model) as client, visit(browser, client.server.url) as page:
        expect(page.locator("main")).to_be_visible()
        page.evaluate(GIVE_FILE, [kind, list(encode_image())])
        assert page.wait_for_selector("#picture") and page.is_visible("#waiting")
        model.release_event.set()
        expect(page.locator("#download")).to_be_enabled()
        expect(page.locator("#waiting")).to_be_hidden()
        page.evaluate(GIVE_FILE, [kind, list(b"text")])
        expect(page.get_by_role("alert")).to_contain_text("not an image")
        page.fill("#text", "<b>x</b>")
        page.click("#run")
        expect(page.get_by_role("alert")).to_contain_text("no class '<b>x</b>'")
        client.server.stop()
        page.click("#run")
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_keyboard_navigation_on_mobile_with_token(browser):
    phone = {"viewport": {"width": 320, "height": 640}}
    with (
        start_server("mdetr-clevr", "s3cret") as client,
        visit(browser, client.server.url, **phone) as page,
    ):
        expect(page.locator("#token")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_contain_text("token is wrong")
        page.fill("#token", "s3cret")
        page.keyboard.press("Enter")
        expect(page.locator("#file")).to_be_focused()
        page.keyboard.press("Tab")  # to the example
        page.keyboard.press("Enter")
        expect(page.locator("#list li").first).to_be_visible()
        while not page.evaluate("document.activeElement.tagName === 'LI'"):
            page.keyboard.press("Tab")
        expect(page.locator(".box.lit")).to_have_count(1)
        assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_the_api_docs_need_no_other_host_and_can_send_a_request(browser):
    with start_server("detr") as client, visit(browser, f"{client.server.url}/docs") as page:
        page.get_by_text("/v1/detect").click()
        page.get_by_text("Try it out").click()
        page.set_input_files("input[type=file]", tiny.PHOTO)
        with page.expect_response("**/v1/detect") as response:
            page.get_by_text("Execute").click()
        assert response.value.json().get("image") == "coffee.jpg", response.value.text()


def test_the_bundled_model_gets_scenes_as_examples(browser):
    model = deixis.load("grounding-dino-scenes", "cpu")
    with start_server(model) as client, visit(browser, client.server.url) as page:
        expect(page.locator("#examples button")).to_have_count(4)
        page.locator("#examples button").first.click()
        expect(page.locator("#list li").first).to_be_visible()
        assert page.locator("#list bdi").first.inner_text() in page.input_value("#text").split(", ")
