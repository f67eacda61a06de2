"""Anthropic's form of `/v1/models`."""

from api.http.json import Json
from api.prompts.served_model import ServedModel

UNKNOWN_DATE = "1970-01-01T00:00:00Z"


def describe_model(name: str, model: ServedModel) -> Json:
    return {
        "id": name,
        "type": "model",
        "display_name": name,
        "created_at": UNKNOWN_DATE,
        "lifecycle": "active",
        "max_input_tokens": model.limits.max_input_tokens,
    }


def list_models(models_by_name: dict[str, ServedModel]) -> Json:
    """List them all on one page."""
    data = [describe_model(name, model) for name, model in models_by_name.items()]
    return {"data": data, "has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
