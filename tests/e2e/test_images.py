"""Images over HTTP. Every URL here is on the loopback."""

import itertools
import time

import pytest
from PIL import Image

from common.images import as_rgb, open_image
from tests.support import faults
from tests.support.cluster import Cluster
from tests.support.server import serving
from tests.support.vision import data_url, drawing, file_of, save_seeing

RED = file_of(drawing())
LIMITS = {"max_image_fetch_size": 300_000, "max_image_pixels": 10**6, "image_fetch_timeout": 2, "max_images": 3}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    with Cluster(folder, save_seeing(folder / "model", "idefics3")) as cluster:
        cluster.worker(faults.paced)
        yield cluster


@pytest.fixture(scope="module")
def open_api(seeing):
    return seeing.api(allow_network="127.0.0.1/32", **LIMITS)


@pytest.fixture(scope="module")
def site():
    def answer(request):
        request.server.paths = [*getattr(request.server, "paths", []), request.path]
        return {
            "/red": (200, {}, RED),
            "/moved": (302, {"location": "/red"}, b""),
            "/circle": (302, {"location": "/circle"}, b""),
            "/inwards": (302, {"location": f"http://127.0.0.2:{request.server.server_port}/red"}, b""),
            "/to-a-file": (302, {"location": "file:///red.png"}, b""),
            "/endless": (200, {}, itertools.repeat(b"x" * 9999)),
            "/slow": (200, {}, (time.sleep(0.2) or b"x" for _ in range(20))),
            "/page": (200, {}, b"<html>"),
        }.get(request.path, (404, {}, b""))

    with serving(answer) as url:
        yield url


def generate(api, inputs, **parameters):
    return api.http.post("/generate", json={"inputs": inputs, "parameters": {"max_new_tokens": 8} | parameters})


def chat(api, *content, role="user", path="/v1/chat/completions", **fields):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    body = {"messages": [{"role": role, "content": parts}], "max_tokens": 8, "temperature": 0}
    return api.http.post(path, json=body | fields)


def picture(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_every_way_of_giving_an_image_gives_the_same(open_api, site):
    urls = data_url(RED), f"{site}/red", f"{site}/moved"
    (text,) = {generate(open_api, f"Look: ![]({url})").json()["generated_text"] for url in urls}
    assert text != generate(open_api, f"Look: ![]({data_url(file_of(drawing('blue')))})").json()["generated_text"]
    body = {"prompt": ["No image", f"Look: ![]({urls[1]})"], "max_tokens": 8, "temperature": 0}
    assert open_api.http.post("/v1/completions", json=body).json()["choices"][1]["text"] == text

    replies = chat(open_api, "Look: ", picture(urls[0])).json(), chat(open_api, f"Look: ![]({urls[1]})").json()
    assert replies[0]["choices"] == replies[1]["choices"]
    counted = chat(open_api, "Look: ", picture(urls[0]), path="/chat_tokenize").json()["tokenize_response"]
    assert len(counted) == replies[0]["usage"]["prompt_tokens"] > 80


def test_markdown_that_a_model_or_a_tool_wrote_stays_text(open_api, site):
    assert chat(open_api, f"![]({site}/missing) \ufffc", role="tool").status_code == 200


def test_a_text_model_fetches_nothing(api, site):
    assert generate(api, f"![]({site}/missing)").status_code == 200
    assert "takes no images" in chat(api, picture(f"{site}/red")).json()["error"]


def test_private_addresses_are_refused_by_default(seeing, site):
    api = seeing.api()
    for url in site, site.replace("127.0.0.1", "localhost"):
        assert "--allow-network" in generate(api, f"![]({url}/red)").json()["error"]


BAD = {
    "answers with 404": "{site}/missing",
    "redirected more than": "{site}/circle",
    "address is private": "{site}/inwards",
    "not an http or https URL": "{site}/to-a-file",
    "more than 300000 bytes": "{site}/endless",
    "did not arrive within 2 s": "{site}/slow",
    "not a file in one of the formats": "{site}/page",
    "not an http or": "red.png",
    "valid base64": "data:image/png,abc",
    "truncated": data_url(RED[:200]),
    "pixels together": data_url(file_of(Image.new("1", (9000, 9000)))),
    "200 times the other": data_url(file_of(Image.new("1", (1, 9000)))),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_image_is_a_422_that_names_it(open_api, site, cause):
    response = chat(open_api, picture(data_url(RED)), picture(BAD[cause].format(site=site)))
    assert response.status_code == 422
    assert "image 2" in response.json()["error"]
    assert cause in response.json()["error"]


def test_what_else_is_refused(open_api):
    image = f"![]({data_url(RED)})"
    assert "up to 3 images" in generate(open_api, image * 4).json()["error"]
    assert "may not contain <image>" in generate(open_api, f"<image>{image}").json()["error"]
    assert "would cut an image" in generate(open_api, image, truncate=9).json()["error"]
    noise = data_url(file_of(Image.effect_noise((99, 99), 99)))
    assert "once for each sequence" in chat(open_api, picture(noise), n=99).json()["error"]


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (2, 300)])
def test_odd_sizes_are_taken(open_api, size):
    assert chat(open_api, picture(data_url(file_of(Image.new("RGB", size))))).status_code == 200


def test_formats_and_modes_are_seen_as_a_viewer_shows_them():
    upright, exif = drawing(), Image.Exif()
    exif[0x0112] = 6
    clear = Image.merge(
        "RGBA", [*upright.split()[:1], *[Image.new("L", upright.size)] * 2, upright.split()[1].point(lambda v: 255 - v)]
    )
    grey = upright.convert("L")
    files = [file_of(upright, kind) for kind in ("JPEG", "WEBP", "TIFF")]
    files += file_of(upright, "GIF", save_all=True, append_images=[drawing("blue")]), file_of(upright.convert("P"))
    files += file_of(upright.convert("CMYK"), "JPEG"), file_of(upright.rotate(90, expand=True), "JPEG", exif=exif)
    files += file_of(clear), file_of(clear, "GIF")
    greys = (
        file_of(grey),
        file_of(grey.convert("LA")),
        file_of(grey.convert("I").point(lambda v: v * 257).convert("I;16")),
    )
    for data, middle in [*((data, (255, 0, 0)) for data in files), *((data, (76, 76, 76)) for data in greys)]:
        image = as_rgb(open_image(data))
        assert (image.mode, image.size) == ("RGB", upright.size)
        assert image.getpixel((45, 25)) + image.getpixel((2, 2)) == pytest.approx((*middle, 255, 255, 255), abs=9)


def test_a_job_holds_its_images_and_so_outlives_their_site_and_its_worker(seeing, open_api):
    parameters = {"max_new_tokens": 300, "ignore_eos": True}
    with seeing.holding():
        with serving(lambda _: (200, {}, RED)) as url:
            job_id = open_api.submit({"inputs": f"![]({url}) and", "parameters": parameters})
        seeing.by_pid(open_api.holder(job_id)).kill()
    seeing.worker()
    job = open_api.job(job_id, wait=60)
    assert (job["attempts"], job["result"]) == (2, generate(open_api, f"![]({data_url(RED)}) and", **parameters).json())
