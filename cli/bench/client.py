"""Times requests. It often shares cores with the server, so it uses the lightest client there is."""

import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from common.errors import first_line

CONNECTIONS = {"http": HTTPConnection, "https": HTTPSConnection}
RERANK_QUERY = "Where does the farmer take his grain?"


class RequestFailed(Exception):
    pass


class Reply(NamedTuple):
    arrivals_s: list[float]  # of each piece of text, from when the request was due
    prompt_tokens: int
    new_tokens: int


class Client(NamedTuple):
    url: str
    api_key: str | None
    timeout_s: float

    def tasks(self) -> dict[str, str]:
        """Return each model's task, by its name. Other servers do not say, so theirs are taken to generate."""
        with self._call("models") as response:
            said = {str(model["id"]): model.get("task") for model in json.load(response)["data"]}
        return {name: task if task in ("embed", "score") else "generate" for name, task in said.items()}

    def pool(self, body: dict[str, Any], due: float, *, reranks: bool) -> Reply:
        """Have the body's `texts` embedded or reranked. Each counts as a new token."""
        others = dict(body)
        texts = others.pop("texts")
        if reranks:
            route, fields = "rerank", {"query": RERANK_QUERY, "documents": texts}
        else:
            route, fields = "embeddings", {"input": texts, "encoding_format": "base64"}
        with self._call(route, fields | others) as response:
            reply = json.load(response)
            num_tokens = reply.get("usage", {}).get("total_tokens", 0)
            return Reply([time.perf_counter() - due], num_tokens, len(reply["results" if reranks else "data"]))

    def complete(self, body: dict[str, Any], due: float) -> Reply:
        """Stream a completion and time its pieces from `due`, a reading of `time.perf_counter`."""
        arrivals: list[float] = []
        usage: dict[str, int] = {}
        finished = False
        with self._call("completions", body) as response:
            for event in _events(response):
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    if choice.get("finish_reason"):
                        finished = True
                    if _is_token(choice, is_first=not arrivals):
                        arrivals.append(time.perf_counter() - due)
        if not finished:
            raise RequestFailed("the stream ended with no finish_reason")
        return Reply(arrivals, usage.get("prompt_tokens", 0), usage.get("completion_tokens") or len(arrivals))

    @contextmanager
    def _call(self, route: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        try:
            url = urlsplit(self.url)
            if url.scheme not in CONNECTIONS or not url.hostname:
                raise RequestFailed("a URL starts with http:// or https://, and names a host")
            path = f"{url.path.rstrip('/').removesuffix('/v1')}/v1/{route}"
            with closing(CONNECTIONS[url.scheme](url.netloc, timeout=self.timeout_s)) as connection:
                if body:
                    connection.request("POST", path, json.dumps(body), headers)
                else:
                    connection.request("GET", path, headers=headers)
                response = connection.getresponse()
                if response.status != 200:
                    excerpt = response.read(200).decode("utf-8", "replace")
                    raise RequestFailed(f"{path} answered {response.status}, {excerpt!r}")
                yield response
        except (OSError, HTTPException) as error:
            raise RequestFailed(first_line(error)) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise RequestFailed(f"the URL or its answer is not OpenAI's kind ({error!r})") from error


def _events(response: HTTPResponse) -> Iterator[Any]:
    """Yield the JSON objects of a stream of server-sent events."""
    for line in response:
        if line.startswith(b"data:") and b"{" in line:
            event = json.loads(line.removeprefix(b"data:"))
            if event.get("error"):
                raise RequestFailed(f"the stream ended with {event['error']}")
            yield event


def _is_token(choice: Any, is_first: bool) -> bool:
    """Say whether a piece counts. An empty one is part of a character, unless it only opens or closes the stream."""
    if choice["text"]:
        return True
    is_last = bool(choice.get("finish_reason"))
    if is_first:
        return is_last  # a reply that is wholly empty still has a time
    return not is_last
