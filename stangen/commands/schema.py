"""The spec's JSON Schema."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from stangen.model.error_models import ERROR_MODELS
from stangen.spec.schema import SpecContent


def schema() -> dict[str, Any]:
    """Build the spec's JSON Schema, for completion and validation in editors.

    Returns
    -------
    dict
        The schema, ready for `json.dump`.

    Examples
    --------
    >>> import stangen
    >>> "compartments" in stangen.schema()["properties"]
    True
    """
    document = SpecContent.model_json_schema()
    *others, last = (f"{m.name}({', '.join(a.name for a in m.arguments)})" for m in ERROR_MODELS)
    error_key = document["$defs"]["Observation"]["properties"]["error"]
    error_key["description"] = f"{', '.join(others)} or {last}."
    return {"$schema": GenerateJsonSchema.schema_dialect} | document
