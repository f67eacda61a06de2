"""A server's texts a second, beside in-process embedders: python -m benchmarks.embeddings URL [URL ...]

Each server must serve sentence-transformers/all-MiniLM-L6-v2. ONNX Runtime is measured too, if it is installed.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pydoc_data.topics import topics
from random import Random
from statistics import median

import numpy as np
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from cli.bench.client import Client
from tests.support.checkpoints import MINILM

NUM_TEXTS = 512
BATCH_SIZE = 32  # sentence-transformers' default
NUM_CLIENTS = 4
NUM_ROUNDS = 5
NUM_QUERIES = 200
QUERY = "Where does the farmer take his grain?"


def mixed_texts(tokenizer):
    """Pick paragraphs of Python's language reference, from one word to as many as the model takes."""
    paragraphs = sorted({" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")} - {""})
    return Random(0).sample([text for text in paragraphs if len(tokenizer.encode(text)) <= 256], NUM_TEXTS)


def batches_of(texts):
    return [texts[start : start + BATCH_SIZE] for start in range(0, len(texts), BATCH_SIZE)]


def send(client, texts):
    return client.pool({"model": MINILM, "texts": texts}, time.perf_counter(), reranks=False)


def through_http(client, texts):
    with ThreadPoolExecutor(NUM_CLIENTS) as threads:
        list(threads.map(partial(send, client), batches_of(texts)))


def onnx_embedder(tokenizer):
    import onnxruntime

    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))

    def embed(texts):
        for batch in batches_of(sorted(texts, key=len)):  # as sentence-transformers does
            inputs = tokenizer(batch, padding=True, return_tensors="np")
            sums = (session.run(None, dict(inputs))[0] * inputs["attention_mask"][..., None]).sum(axis=1)
            sums /= np.linalg.norm(sums, axis=1, keepdims=True)

    return embed


def main(urls):
    model = SentenceTransformer(MINILM)
    texts = mixed_texts(model.tokenizer)
    clients = [Client(url, None, 300) for url in urls]
    embedders = {client.url: partial(through_http, client) for client in clients}
    embedders["sentence-transformers"] = model.encode
    if find_spec("onnxruntime"):
        embedders["ONNX Runtime"] = onnx_embedder(model.tokenizer)

    rates = {name: [] for name in embedders}
    for round_ in range(NUM_ROUNDS + 1):
        for name, embed in embedders.items():
            began = time.perf_counter()
            embed(texts if round_ else texts[:BATCH_SIZE])
            if round_:
                rates[name].append(NUM_TEXTS / (time.perf_counter() - began))
    print(f"{np.mean([len(ids) for ids in model.tokenizer(texts).input_ids]):.0f} tokens a text")
    for name, own in rates.items():
        ratio = median(first / rate for first, rate in zip(rates[urls[0]], own, strict=True))
        print(f"{name}: {median(own):.0f} texts/s, first ÷ this {ratio:.2f}")
    for client in clients:
        times_ms = [1000 * send(client, [QUERY]).arrivals_s[0] for _ in range(NUM_QUERIES)]
        print(f"{client.url}: one query in {median(times_ms):.1f} ms, {np.percentile(times_ms, 99):.1f} at p99")


if __name__ == "__main__":
    main(sys.argv[1:])
