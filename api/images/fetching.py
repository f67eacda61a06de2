"""Gets the bytes of a request's images, so that its job needs no network."""

import asyncio
import base64
import re
from collections.abc import Sequence
from urllib.parse import unquote

import httpx2

from api.addresses import AddressRefused, GuardedTransport, check_url
from api.errors import invalid
from common import VERSION
from common.settings import ApiSettings

MAX_REDIRECTS = 5
HEADERS = {"accept": "image/*", "accept-encoding": "identity", "user-agent": f"tokenmill/{VERSION}"}


class _Unavailable(Exception):
    pass


class Fetcher:
    def __init__(self, settings: ApiSettings) -> None:
        self._settings = settings
        self._transport = GuardedTransport(settings.allow_network)

    async def fetch(self, urls: Sequence[str]) -> dict[str, bytes]:
        """By URL. One may hold a secret, so an error gives only its number."""
        settings, files, number = self._settings, dict[str, bytes](), 0
        if len(urls) > settings.max_images:
            raise invalid(f"a request may have up to {settings.max_images} images. Given: {len(urls)}")
        try:
            async with asyncio.timeout(settings.image_fetch_timeout):
                for url in dict.fromkeys(urls):
                    number, room = urls.index(url) + 1, settings.max_image_fetch_size - sum(map(len, files.values()))
                    files[url] = _decode(url) if url.startswith("data:") else await self._get(url, room)
        except TimeoutError:
            raise invalid(f"image {number} did not arrive within {settings.image_fetch_timeout:g} s") from None
        except (AddressRefused, _Unavailable) as error:
            raise invalid(f"image {number} cannot be fetched: {error}") from error
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, UnicodeError) as error:
            raise invalid(
                f"image {number} cannot be fetched: the connection failed ({type(error).__name__})"
            ) from error
        return files

    async def _get(self, url: str, room: int) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            check_url(url, self._settings.allow_network)
            response = await self._transport.handle_async_request(httpx2.Request("GET", url, headers=HEADERS))
            try:
                if not response.has_redirect_location:
                    return await self._read(response, room)
                url = str(httpx2.URL(url).join(response.headers["location"]))
            finally:
                await response.aclose()
        raise _Unavailable(f"it is redirected more than {MAX_REDIRECTS} times")

    async def _read(self, response: httpx2.Response, room: int) -> bytes:
        if response.status_code != 200:
            raise _Unavailable(f"its server answers with {response.status_code}")
        data = bytearray()
        async for piece in response.aiter_raw():  # not decompressed, which would have no bound
            data += piece
            if len(data) > room:
                raise _Unavailable(f"the images have more than {self._settings.max_image_fetch_size} bytes")
        return bytes(data)


def _decode(url: str) -> bytes:
    head, _, data = url.partition(",")
    try:
        if head.endswith(";base64"):
            return base64.b64decode(re.sub(r"\s", "", unquote(data)) + "==", b"-_")
    except ValueError:
        pass
    raise _Unavailable("it should be data:<type>;base64,<data>, in valid base64")
