"""Images over HTTP. Every URL here is on the loopback."""

import base64
import io
import itertools
import json
import random
import time

import pytest
from PIL import Image
from pillow_heif import from_pillow

from api.prompts.images.fetching import Fetcher
from common.images.decoding import as_rgb, open_image
from common.settings import ApiSettings
from tests.support import faults
from tests.support.cluster import Cluster, eventually
from tests.support.http import is_refused, message_of
from tests.support.server import serving
from tests.support.vision import data_url, drawing, file_of, save_seeing

RED = file_of(drawing())
LIMITS = {"max_image_fetch_size": 300_000, "max_image_pixels": 10**6, "image_fetch_timeout": 2, "max_images": 3}
LESS_THAN_A_PHOTO = {"payload_limit": 2_000_000}
LIMITS |= {"max_pixels_per_image": 2 * 10**6} | LESS_THAN_A_PHOTO
PHOTO = file_of(Image.frombytes("RGB", (2000, 1500), random.Random(0).randbytes(9_000_000)), "JPEG", quality=95)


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
def default_api(seeing):
    return seeing.api(**LESS_THAN_A_PHOTO)


@pytest.fixture(scope="module")
def mixed_api(seeing, tiny):
    """It also serves a text model, so no other API here, with other limits, works on its batches."""
    return seeing.api(model_id=f"{seeing.settings['model_id']},{tiny}", **LESS_THAN_A_PHOTO)


@pytest.fixture(scope="module")
def site():
    def answer(request):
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

    replies = chat(open_api, "Look: ", picture(urls[0])).json(), chat(open_api, "Look: ", picture(urls[1])).json()
    assert replies[0]["choices"] == replies[1]["choices"]
    counted = chat(open_api, "Look: ", picture(urls[0]), path="/chat_tokenize").json()["tokenize_response"]
    assert len(counted) == replies[0]["usage"]["prompt_tokens"] > 80


@pytest.mark.parametrize("role", ["user", "system", "tool"])
def test_markdown_in_a_chat_stays_text_and_is_not_fetched(open_api, role):
    assert chat(open_api, "Fix this README: ![](docs/ui.png) \ufffc", role=role).status_code == 200
    fetched = []
    with serving(lambda request: fetched.append(request.path) or (200, {}, RED)) as url:
        parts = f"![]({url}/written)", picture(f"{url}/attached")
        assert chat(open_api, *parts, role=role).status_code == 200
        assert parts[0] in chat(open_api, parts[0], role=role, path="/chat_tokenize").json()["templated_text"]
    assert fetched == ["/attached"]


def test_a_text_model_fetches_nothing(api, site):
    assert generate(api, f"![]({site}/missing)").status_code == 200
    assert "takes no images" in message_of(chat(api, picture(f"{site}/red")))


def test_private_addresses_are_refused_by_default(default_api, site):
    for url in site, site.replace("127.0.0.1", "localhost"):
        assert "--allow-network" in generate(default_api, f"![]({url}/red)").json()["error"]


BAD = {
    "answers with 404": "{site}/missing",
    "redirected more than": "{site}/circle",
    "address is private": "{site}/inwards",
    "not an http or https URL": "{site}/to-a-file",
    "more than 300000 bytes (--max-image-fetch-size)": "{site}/endless",
    "did not arrive within 2 s (--image-fetch-timeout)": "{site}/slow",
    "not a file in one of the formats": "{site}/page",
    "not an http or": "red.png",
    "valid base64": "data:image/png,abc",
    "truncated": data_url(RED[:200]),
    "bytes (--max-image-fetch-size)": data_url(bytes(300_000)),
    "--max-pixels-per-image is 2000000": data_url(file_of(Image.new("1", (9000, 9000)))),
    "--max-image-pixels is 1000000": data_url(file_of(Image.new("1", (1000, 1000)))),
    "NaN": data_url(file_of(Image.new("F", (9, 9), float("nan")), "TIFF")),
    "200 times the other": data_url(file_of(Image.new("1", (1, 9000)))),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_image_is_refused_by_number(open_api, site, cause):
    response = chat(open_api, picture(data_url(RED)), picture(BAD[cause].format(site=site)))
    assert is_refused(response)
    assert "image 2" in message_of(response)
    assert cause in message_of(response)


def test_what_else_is_refused(open_api):
    image = f"![]({data_url(RED)})"
    assert "up to 3 images (--max-images)" in generate(open_api, image * 4).json()["error"]
    assert "may not contain <image>" in generate(open_api, f"<image>{image}").json()["error"]
    assert "would cut an image" in generate(open_api, image, truncate=9).json()["error"]
    noise = data_url(file_of(Image.effect_noise((99, 99), 99)))
    assert "once for each sequence (--max-image-fetch-size)" in message_of(chat(open_api, picture(noise), n=99))
    too_long = chat(open_api, picture(data_url(PHOTO)))
    assert (too_long.status_code, "--max-image-fetch-size" in message_of(too_long)) == (413, True)


def test_what_phones_make_gets_an_answer(default_api):
    heic = io.BytesIO()
    from_pillow(drawing()).save(heic)
    files = [PHOTO, file_of(drawing(size=(8160, 6144)), "JPEG"), heic.getvalue()]
    files += file_of(drawing(), "AVIF"), file_of(drawing(), "BMP"), file_of(drawing(), "WEBP", exif=b"damaged")
    files.append(file_of(drawing(), "MPO", save_all=True, append_images=[drawing("blue")]))
    assert len(PHOTO) > 3_000_000
    response = chat(default_api, "Look: ", *(picture(data_url(data)) for data in files))
    assert response.status_code == 200, response.text


def test_a_photo_may_come_in_any_request_and_however_json_escapes_it(default_api):
    url = data_url(PHOTO)
    text = generate(default_api, f"![]({url})").json()["generated_text"]
    body = json.dumps({"prompt": [f"![]({url})"], "max_tokens": 8, "temperature": 0})
    for written in body.replace("/", "\\/").replace("+", "\\u002B"), body.replace("+", "%2B"):
        response = default_api.http.post(
            "/v1/completions", content=written, headers={"content-type": "application/json"}
        )
        assert response.json()["choices"][0]["text"] == text
    wrapped = f"data:image/jpeg;base64,{base64.encodebytes(PHOTO).decode()}"
    instance = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": wrapped}]}]}
    assert default_api.http.post("/vertex", json={"instances": [instance | {"max_tokens": 1}]}).status_code == 200


@pytest.mark.slow
async def test_only_a_huge_photo_is_reduced_and_it_stays_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    huge = Image.new("L", (16_320, 12_240), "white")
    huge.paste(0, (0, 0, 8000, 6000))
    urls = data_url(file_of(huge, "JPEG", exif=exif)), data_url(PHOTO)
    files = await Fetcher(ApiSettings()).fetch(urls)
    assert files[urls[1]] == PHOTO
    copy = as_rgb(open_image(files[urls[0]]))
    assert copy.size == pytest.approx((3050, 4066), abs=1)
    assert (copy.getpixel((3000, 50)), copy.getpixel((50, 50))) == ((0, 0, 0), (255, 255, 255))


def test_the_room_for_images_is_not_for_text(default_api):
    url = data_url(PHOTO)
    responses = [
        chat(default_api, "word " * 400_001, picture(url)),
        chat(default_api, "é" * 700_000, f"data:;base64,{'é' * 700_000}"),
        chat(default_api, url),
        chat(default_api, f"![]({url})"),
        chat(default_api, picture(url), unknown=[[]] * 700_000),
        chat(default_api, picture(url), unknown=[";base64,"] * 200_000),
        generate(default_api, url),
        generate(default_api, f"![]({url}"),
        generate(default_api, "Hello", stop=[f"![]({url})"]),
    ]
    for response in responses:
        assert (response.status_code, "--payload-limit" in message_of(response)) == (413, True)


def test_a_batch_s_lines_have_room_for_photos_but_not_for_text(mixed_api):
    url = data_url(PHOTO)
    http = mixed_api.http
    bodies = [
        {"messages": [{"role": "user", "content": content}], "max_tokens": 1} for content in ([picture(url)], url)
    ]
    lines = [bodies[0], {"body": bodies[0]}, bodies[1], bodies[0] | {"unknown": [[]] * 700_000}]
    lines.append({"body": bodies[0], "unknown": url})
    file = http.post("/v1/files", files={"file": "\n".join(map(json.dumps, lines))}, data={"purpose": "batch"}).json()
    batch = http.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": "/v1/chat/completions"}).json()
    errors_id = eventually(lambda: http.get(f"/v1/batches/{batch['id']}").json()["error_file_id"])
    errors = [json.loads(line)["error"] for line in http.get(f"/v1/files/{errors_id}/content").iter_lines()]
    assert [error["line"] for error in errors] == [3, 4, 5]
    assert all("--payload-limit" in error["message"] for error in errors)


def test_a_photo_is_text_to_a_text_model_beside_one_that_sees(mixed_api, tiny):
    body = {"prompt": f"![]({data_url(PHOTO)})", "max_tokens": 1}
    assert mixed_api.http.post("/v1/completions", json=body).status_code == 200
    assert mixed_api.http.post("/v1/completions", json=body | {"model": str(tiny)}).status_code == 413
    assert mixed_api.http.post("/embed", json={"inputs": body["prompt"]}).status_code == 413


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (2, 300)])
def test_odd_sizes_are_taken(open_api, size):
    assert chat(open_api, picture(data_url(file_of(Image.new("RGB", size))))).status_code == 200


def test_formats_and_modes_are_seen_as_a_viewer_shows_them():
    upright = drawing()
    exif = Image.Exif()
    exif[0x0112] = 6
    clear = Image.merge(
        "RGBA", [*upright.split()[:1], *[Image.new("L", upright.size)] * 2, upright.split()[1].point(lambda v: 255 - v)]
    )
    grey = upright.convert("L")
    files = [file_of(upright, kind) for kind in ("JPEG", "WEBP", "TIFF", "BMP", "AVIF")]
    files.append(file_of(upright, "MPO", save_all=True, append_images=[drawing("blue")]))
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


def test_a_repeated_submission_fetches_nothing(open_api):
    with serving(lambda _: (200, {}, RED)) as url:
        body = {"inputs": f"![]({url}/red)", "parameters": {"max_new_tokens": 2}}
        first = open_api.http.post("/jobs", json=body, headers={"idempotency-key": "with an image"})
    again = open_api.http.post("/jobs", json=body, headers={"idempotency-key": "with an image"})
    assert (again.status_code, again.json()["id"]) == (202, first.json()["id"])


def test_responses_and_messages_see_a_large_photo_as_chat_does(seeing):
    api = seeing.api(payload_limit=100_000)
    url = data_url(PHOTO)
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    fields = {"max_tokens": 5, "temperature": 0}

    def post(path, part, field="messages", **more):
        response = api.http.post(path, json={field: [{"role": "user", "content": [part]}], **more})
        assert response.status_code == 200, response.text
        return response.json()

    in_chat = post("/v1/chat/completions", {"type": "image_url", "image_url": {"url": url}}, **fields)
    source = {"type": "base64", "media_type": media_type, "data": data}
    message = post("/v1/messages", {"type": "image", "source": source}, **fields)
    part = {"type": "input_image", "image_url": url}
    response = post("/v1/responses", part, "input", max_output_tokens=5, temperature=0)
    text = in_chat["choices"][0]["message"]["content"]
    assert message["content"][0]["text"] == response["output"][0]["content"][0]["text"] == text
    later = post(
        "/v1/responses/input_tokens",
        {"type": "input_text", "text": "So?"},
        "input",
        previous_response_id=response["id"],
    )
    assert later["input_tokens"] > response["usage"]["input_tokens"] == in_chat["usage"]["prompt_tokens"]
