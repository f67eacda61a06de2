"""Embedding and reranking through real processes, with real clients."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from api.prompts.pooling import Pair
from tests.support.checkpoints import CORPUS, MINILM, RERANKER
from tests.support.cluster import Cluster, eventually
from tests.support.commands import ROOT
from tests.support.embedders import Pooling, save_embedder

QUERY = "Where does the farmer take his grain?"
DOCUMENTS = ["The children skated all winter.", "Farmers bring their grain to the mill.", "Bread costs money."]
LABELS = {0: "sad", 1: "calm", 2: "glad"}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return str(save_embedder(folder, auto=AutoModelForSequenceClassification, id2label=LABELS))


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny, classifier):
    """A cluster with a model of each kind. The one that generates is not the first."""
    with Cluster(tmp_path_factory.mktemp("served"), tiny) as cluster:
        model_ids = classifier, MINILM, str(tiny), RERANKER
        workers = [cluster.worker(model_id=model_id, wait=False) for model_id in model_ids]
        api = cluster.api(model_id=model_ids)
        for worker in workers:
            worker.wait_for_log("is ready")
        yield cluster, api
        cluster.assert_clean()


@pytest.fixture(scope="module")
def api(served):
    return served[1]


@pytest.fixture(scope="module")
def vectors():
    return Pooling(MINILM)([QUERY, *DOCUMENTS])


@pytest.fixture(scope="module")
def logits():
    return Pooling(RERANKER)([Pair(QUERY, document) for document in DOCUMENTS])[:, 0]


@pytest.fixture
def client(api):
    return openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0)


def post(api, path, **body):
    response = api.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_the_openai_client(client, vectors, options):
    reply = client.embeddings.create(model=MINILM, input=[QUERY, *DOCUMENTS], **options)
    assert [item.index for item in reply.data] == [0, 1, 2, 3]
    assert np.array_equal([item.embedding for item in reply.data], vectors)
    num_tokens = sum(map(len, AutoTokenizer.from_pretrained(MINILM)([QUERY, *DOCUMENTS]).input_ids))
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (MINILM, num_tokens, num_tokens)


def test_token_ids_and_fewer_dimensions(api, client, vectors):
    ids = [piece["id"] for piece in post(api, "/tokenize", model=MINILM, inputs=QUERY)]
    [item] = client.embeddings.create(model=MINILM, input=ids, dimensions=32).data
    np.testing.assert_allclose(item.embedding, vectors[0, :32] / np.linalg.norm(vectors[0, :32]), atol=1e-6)


def test_langchain_and_the_hub_s_client(api, vectors):
    langchain = OpenAIEmbeddings(
        model=MINILM, base_url=f"{api.url}/v1", api_key="none", check_embedding_ctx_length=False
    )
    np.testing.assert_allclose(langchain.embed_documents(DOCUMENTS), vectors[1:], atol=1e-6)
    embedded = InferenceClient(f"{api.url}/embed").feature_extraction(QUERY, normalize=True, truncate=True)
    np.testing.assert_allclose(embedded, vectors[:1], atol=1e-6)


def test_tei_s_routes(api, vectors, logits):
    np.testing.assert_allclose(post(api, "/embed", inputs=DOCUMENTS), vectors[1:], atol=1e-6)
    cosines = post(api, "/similarity", inputs={"source_sentence": QUERY, "sentences": DOCUMENTS})
    np.testing.assert_allclose(cosines, vectors[1:] @ vectors[0], atol=1e-6)

    ranks = post(api, "/rerank", query=QUERY, texts=DOCUMENTS, return_text=True)
    assert ranks[0] == {"index": 1, "score": pytest.approx(sigmoid(logits[1])), "text": DOCUMENTS[1]}
    raw = post(api, "/rerank", query=QUERY, texts=DOCUMENTS, raw_scores=True)
    assert raw == [{"index": index, "score": logits[index]} for index in np.argsort(-logits)]
    assert post(api, "/predict", model=RERANKER, inputs=[QUERY, DOCUMENTS[1]]) == [
        {"score": ranks[0]["score"], "label": "LABEL_0"}
    ]


def test_a_classifier_s_labels_come_best_first(api, classifier):
    expected = Pooling(classifier)(["mill", Pair("a", "b")])
    batch = post(api, "/predict", inputs=[["mill"], ["a", "b"]])
    for predictions, row in zip(batch, expected, strict=True):
        assert [prediction["label"] for prediction in predictions] == [LABELS[index] for index in np.argsort(-row)]
        assert [prediction["score"] for prediction in predictions] == pytest.approx(
            sorted(np.exp(row) / np.exp(row).sum(), reverse=True), abs=1e-6
        )
    assert post(api, "/predict", inputs="mill") == batch[0]


def test_the_cohere_clients(api, logits):
    second = cohere.ClientV2("none", base_url=api.url).rerank(model=RERANKER, query=QUERY, documents=DOCUMENTS, top_n=1)
    assert [(item.index, item.relevance_score) for item in second.results] == [(1, pytest.approx(sigmoid(logits[1])))]
    documents = [{"text": document} for document in DOCUMENTS]
    first = cohere.Client("none", base_url=api.url).rerank(query=QUERY, documents=documents, return_documents=True)
    assert [item.document.text for item in first.results] == [DOCUMENTS[index] for index in np.argsort(-logits)]


def test_only_version_1_repeats_the_documents_unasked_as_jina_does(api):
    [first], [second] = (post(api, f"/{v}/rerank", query="a", documents=["b"])["results"] for v in ("v1", "v2"))
    assert "document" not in second
    assert first == second | {"document": {"text": "b"}}


def test_a_document_is_cut_where_the_protocol_says(api):
    def score(document, **options):
        return post(api, "/v2/rerank", query=QUERY, documents=[document], **options)["results"][0]["relevance_score"]

    assert score("grain mill winter", max_tokens_per_doc=2) == score("grain mill")
    assert score("mill " * 600) == score("mill " * 900)
    assert post(api, "/embed", inputs="mill " * 600 + "river", truncation_direction="Left") == post(
        api, "/embed", inputs="mill " * 253 + "river", truncate=False
    )
    assert post(api, "/v1/embeddings", input="mill " * 600, truncate_prompt_tokens=-1)["usage"]["total_tokens"] == 256


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/embeddings", {"input": ["a", "b", ""]}, 400, "`input.2` is empty"),
        ("/v1/embeddings", {"input": []}, 400, "is empty"),
        ("/v1/embeddings", {"input": ["a", "mill " * 255]}, 400, "`input.1` has 257 tokens, and the most is 256"),
        ("/v1/embeddings", {"input": "mill " * 700_000}, 400, "`input.0` has more than 256 tokens"),
        ("/v1/embeddings", {"input": [[101], [99_999]]}, 400, "`input.1` has a token id outside"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "at most 2048 items"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, 400, "`dimensions` must be <= 384"),
        ("/v1/embeddings", {"input": "a", "model": RERANKER}, 400, f"{RERANKER} reranks"),
        ("/embed", {"inputs": ["a", "mill " * 255], "truncate": False}, 422, "`inputs.1` has 257 tokens"),
        ("/embed", {"inputs": "a", "prompt_name": "nothing"}, 422, "`prompt_name` is not one"),
        ("/rerank", {"query": "a", "texts": ["b", ""]}, 400, "`texts.1` is empty"),
        ("/rerank", {"query": "a", "texts": ["b", "mill " * 9000], "truncate": False}, 422, "`texts.1` has more than"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "truncate_prompt_tokens": 5}, 400, "is not supported"),
        ("/rerank", {"query": "", "texts": ["b"]}, 422, "`query`"),
        ("/predict", {"inputs": [["a", "b", "c"]]}, 422, "`inputs` should be"),
        ("/v2/rerank", {"query": "a", "documents": ["b"], "model": MINILM}, 422, f"{MINILM} embeds texts"),
        ("/generate", {"inputs": "a", "model": MINILM}, 422, f"{MINILM} embeds texts"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}], "model": MINILM},
            400,
            "embeds texts",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(api, path, body, status, cause):
    response = api.http.post(path, json=body)
    assert response.status_code == status
    assert cause in response.text


def test_each_model_s_task_is_known(api, tiny):
    assert [model["task"] for model in api.http.get("/v1/models").json()["data"]] == [
        "score",
        "embed",
        "generate",
        "score",
    ]
    info = api.http.get("/info", params={"model": MINILM}).json()
    assert (info["task"], info["dimensions"], info["max_input_tokens"]) == ("embed", 384, 256)
    assert api.http.get("/info").json()["model_id"] == str(tiny)
    assert post(api, "/v1/completions", prompt="a", max_tokens=1)["model"] == str(tiny)
    refusal = api.http.post("/rerank", json={"query": "a", "texts": ["b"], "model": str(tiny)})
    assert "generates text" in refusal.json()["error"]
    post(api, "/embed", inputs="a")
    assert f'tokenmill_model_info{{model="{MINILM}",task="embed"}} 1' in api.http.get("/metrics").text
    eventually(lambda: "tokenmill_pooled_inputs_total" in api.http.get("/metrics").text)


def test_the_largest_requests_run_side_by_side_and_leave_nothing_in_redis(served, vectors):
    cluster, api = served

    def embed(_):
        return api.http.post("/embed", json={"inputs": ["a"] * 2047 + [QUERY]})

    with ThreadPoolExecutor(2) as threads:
        for response in threads.map(embed, range(2)):
            assert len(response.json()) == 2048
            np.testing.assert_allclose(response.json()[-1], vectors[0], atol=1e-6)
            eventually(lambda response=response: not cluster.redis.client.keys(f"*{response.headers['x-job-id']}*"))


@pytest.mark.parametrize("fields", [{"model": MINILM}, {"encoding_format": "float"}])
def test_a_job(api, vectors, fields):
    job = api.job(api.submit({"input": DOCUMENTS} | fields), wait=30)
    assert np.array_equal([item["embedding"] for item in job["result"]["data"]], vectors[1:])
    assert job["generated_tokens"] == 0
    assert json.loads(api.http.get(f"/jobs/{job['id']}/stream").text.partition("data: ")[2]) == job["result"]
    assert api.http.get("/pool").status_code == 200


def test_a_batch(client, vectors):
    lines = [{"custom_id": text, "url": "/v1/embeddings", "body": {"input": text}} for text in [*DOCUMENTS, ""]]
    file = client.files.create(file=("texts.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h")
    eventually(lambda: client.batches.retrieve(batch.id).status == "completed")
    batch = client.batches.retrieve(batch.id)
    answers = map(json.loads, client.files.content(batch.output_file_id).text.splitlines())
    by_text = {answer["custom_id"]: answer["response"]["body"]["data"][0]["embedding"] for answer in answers}
    assert np.array_equal([by_text[text] for text in DOCUMENTS], vectors[1:])
    assert "`input.0` is empty" in client.files.content(batch.error_file_id).text


def test_the_manual_s_example(api):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/embeddings.md").read_text(), re.DOTALL)
    assert len(example.splitlines()) <= 30
    script = example.replace("http://127.0.0.1:3000", api.url)
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.startswith("Source: The mill is closed on Mondays.\nAnswer: ")


@pytest.mark.parametrize("model_id", [MINILM, RERANKER])
def test_bench_measures_a_model_by_its_task(api, model_id):
    flags = "--model", model_id, "--rounds", "1", "--requests", "4", "--prompt-tokens", "4"
    output = subprocess.check_output([sys.executable, "-m", "cli", "bench", "url", api.url, *flags], text=True)
    assert "Texts/s" in output
    assert "documents" in output


def test_a_killed_worker_s_inputs_are_done_by_another_and_the_root_embeds(tmp_path):
    texts = [f"{number} {CORPUS}" for number in range(100)]
    with Cluster(tmp_path, MINILM) as cluster:
        first = cluster.worker()
        api = cluster.api()
        job_id = api.submit({"input": texts})
        eventually(lambda: cluster.redis.client.keys(f"*:log:{job_id}"))
        first.kill()
        assert api.job(job_id)["status"] == "running"
        cluster.worker(threads=2)
        job = api.job(job_id, wait=120)
        embeddings = np.array([item["embedding"] for item in job["result"]["data"]])
        assert len(embeddings) == len(texts)
        np.testing.assert_allclose(InferenceClient(api.url).feature_extraction(texts[::9]), embeddings[::9], atol=1e-6)
        cluster.assert_clean()
