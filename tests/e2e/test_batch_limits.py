"""Batches that are large, many, orphaned or broken, and must cost the others nothing."""

import asyncio
import json
import logging
import socket
from unittest import mock

import pytest

from api.routes.route_classes import MAX_UPLOAD_BYTES
from common.queue.batches import BatchSpec, BatchStore
from common.queue.files import File, FileStore
from common.queue.keys import Key
from common.queue.keyspace import BYTES_PER_CALL
from common.queue.refusals import StoreFull
from common.redis.connection import connect
from common.tenants import SOLE_TENANT
from tests.support import faults
from tests.support.batches import CHAT, client_of, ended, line, many, read, start
from tests.support.checkpoints import save_tiny
from tests.support.cluster import eventually
from tests.support.http import chat
from tests.support.receiver import OPEN, Receiver


def batch_id(number):
    return f"batch_{number:032}"


async def create(batches, number):
    await batches.create(batch_id(number), BatchSpec("", CHAT, "24h", None, 0, 0, {}, ""), 60, 1, 10**6)


def test_no_call_to_redis_carries_more_than_a_small_part_of_a_batch(cluster, api):
    cluster.worker()
    client = client_of(cluster.api())
    cluster.redis.client.config_set("client-query-buffer-limit", 4 * BYTES_PER_CALL)
    cluster.redis.client.config_set("client-output-buffer-limit", f"normal {4 * BYTES_PER_CALL} 0 0")
    long_ids = [f"{number:0100000}" for number in range(40)]
    lines = [json.dumps({"custom_id": id_, "body": chat(max_tokens=1)}) for id_ in long_ids]
    lines.append(json.dumps({"note": "aé" * 600_000, "body": chat("at the end")}, ensure_ascii=False))
    data = "\n".join(lines).encode()

    batch = ended(client, start(client, data))
    *short, long = read(client, batch.output_file_id)
    assert [answer["custom_id"] for answer in short] == long_ids
    assert long["response"]["body"]["choices"] == api.http.post(CHAT, json=chat("at the end")).json()["choices"]
    assert client.files.content(batch.input_file_id).content == data
    assert not cluster.redis.client.keys("*:batch-*")


def test_an_upload_that_announces_too_many_bytes_is_refused_unread(api):
    head = f"POST /v1/files HTTP/1.1\r\nHost: test\r\nContent-Length: {MAX_UPLOAD_BYTES + 1}\r\n"
    with socket.create_connection(("127.0.0.1", api.port), timeout=60) as connection:
        connection.sendall(f"{head}Content-Type: multipart/form-data; boundary=b\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


async def test_an_upload_counts_from_its_start_until_it_fails(redis_server):
    first, second = (File(f"file-{number:032}", "", "batch", 600, 0, 2**32) for number in range(2))

    async def content():
        yield b"a" * 600

    async def broken_off():
        yield b"a" * BYTES_PER_CALL
        with pytest.raises(StoreFull):
            await files.upload(second, content(), 1000)
        raise EOFError

    async with await connect(redis_server.url) as redis:
        files = FileStore(redis)
        with pytest.raises(EOFError):
            await files.upload(first, broken_off(), 1000)
        await files.upload(second, content(), 1000)
        assert await files.listed(SOLE_TENANT, 9, None, None, newest_first=True) == [second]
        assert not await redis.keys("*:draft:*")


async def test_the_index_of_batches_is_trimmed_and_listed_in_pages(redis_server):
    async with await connect(redis_server.url) as redis:
        batches = BatchStore(redis)
        index = batches.key(Key.BATCHES)
        await redis.zadd(index, {batch_id(number): 0 for number in range(1000, 1050)})  # their records have expired
        for number in range(300):
            await create(batches, number)
        assert await redis.zcard(index) == 300

        await redis.delete(*(batches.key(Key.BATCH, batch_id(number)) for number in range(2, 298)))
        listed = await batches.newest(SOLE_TENANT, 9, after=batch_id(299))
        assert [batch.id for batch in listed] == [batch_id(298), batch_id(1), batch_id(0)]
        assert await redis.zcard(index) == 4


def test_a_batch_whose_model_is_served_no_more_can_be_cancelled(cluster, tmp_path):
    api = cluster.api(faults.short_waits)
    batch = start(client_of(api), many(20))
    eventually(lambda: client_of(api).batches.retrieve(batch.id).status == "in_progress")
    api.kill()
    client = client_of(cluster.api(faults.short_waits, model_id=str(save_tiny(tmp_path / "other"))))
    client.batches.cancel(batch.id)
    assert ended(client, batch).request_counts.not_run == 20
    cluster.assert_clean()


def reads_slowly():
    from api.background.batch_input import InputFile

    lines = InputFile.lines

    async def slow_lines(self):
        logging.warning("Reading")
        await asyncio.sleep(5)
        async for each in lines(self):
            yield each

    faults.short_waits()
    InputFile.lines = slow_lines


def test_a_step_that_outlasts_a_task_s_lease_is_taken_once(cluster):
    apis = [cluster.api(reads_slowly) for _ in range(2)]
    client = client_of(apis[0])
    batch = start(client, many(1))
    eventually(lambda: client.batches.retrieve(batch.id).status == "in_progress")
    assert sum(api.log.count("Reading") for api in apis) == 1


class Panic(BaseException):
    pass


def has_bugs():
    """Make the API panic at line 2 of any batch, at the file of a batch to /generate, and at any webhook."""
    from api.background import batch_input, batches, webhooks

    prepare = batches.BatchRunner._prepare
    parser = batch_input.LineParser

    async def prepare_or_panic(self, batch_job, line):
        if line.number == 2:
            raise Panic
        return await prepare(self, batch_job, line)

    def parser_or_panic(spec, *arguments):
        if spec.endpoint == "/generate":
            raise Panic
        return parser(spec, *arguments)

    faults.short_waits()
    batches.BatchRunner._prepare = prepare_or_panic
    batch_input.LineParser = parser_or_panic
    webhooks._body = mock.Mock(side_effect=Panic)


def test_a_bug_or_a_damaged_record_harms_only_the_line_batch_or_webhook_that_meets_it(cluster):
    cluster.redis.client.hset(f"tokenmill:1:{{shared}}:batch:{batch_id(0)}", "spec", b"\xc1")
    cluster.redis.client.sadd("tokenmill:1:{shared}:open-batches", batch_id(0))
    cluster.worker()
    api = cluster.api(has_bugs, **OPEN)
    client = client_of(api)
    file = client.files.create(file=line(1).encode(), purpose="batch")
    with Receiver() as receiver:
        body = {"input_file_id": file.id, "endpoint": "/generate", "webhook_url": receiver.url}
        doomed = ended(client, client.batches.retrieve(api.http.post("/v1/batches", json=body).json()["id"]))
        api.wait_for_log("given up after 4 attempts")
    assert (doomed.status, doomed.errors.data[0].code) == ("failed", "server_error")

    batch = ended(client, start(client, many(3)))
    (failure,) = read(client, batch.error_file_id)
    assert (batch.request_counts.completed, failure["line"]) == (2, 2)
    assert "unexpected Panic" in failure["error"]["message"]
    assert api.http.get("/metrics").status_code == 200
    assert doomed.id not in api.log
