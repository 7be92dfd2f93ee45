"""TEI's request and response schemas. As in TEI, an unknown request field is ignored."""

from typing import Annotated, Any, Literal

from fastapi import HTTPException
from pydantic import BaseModel, Field, PlainValidator, StrictBool, StrictInt

from latechunk.server.http.errors import EmptyInput
from latechunk.server.http.responses import Usage
from latechunk.server.http.schemas import MAX_INPUTS

TextOrIds = str | list[int]


def _parse_inputs(value: Any) -> list[TextOrIds]:
    """Return the single input or the batch `value` as a list."""
    is_batch = isinstance(value, list) and not (value and type(value[0]) is int)
    items = value if is_batch else [value]
    if len(items) > MAX_INPUTS:
        raise HTTPException(
            413, f"batch size {len(items)} > maximum allowed batch size {MAX_INPUTS}"
        )
    if not all(isinstance(item, str) or _is_id_list(item) for item in items):
        raise ValueError("expected a string, a list of token ids, or a list of those")
    if not (items and all(items)):
        raise EmptyInput(400, "`inputs` cannot be empty")
    return items


def _parse_texts(value: Any) -> list[TextOrIds]:
    items = _parse_inputs(value)
    if not all(isinstance(item, str) for item in items):
        raise ValueError("expected a string or a list of strings")
    return items


def _is_id_list(item: Any) -> bool:
    return isinstance(item, list) and all(type(token_id) is int for token_id in item)


_Inputs = Annotated[
    list[TextOrIds],
    PlainValidator(_parse_inputs, json_schema_input_type=TextOrIds | list[TextOrIds]),
]
_PromptName = Annotated[
    str | None, Field(description="`query` or `document`. Default: no prefix, or the server's.")
]
_Dimensions = Annotated[
    StrictInt | None, Field(description="Keep this many leading dimensions. Default: all.")
]


class EmbedRequest(BaseModel):
    inputs: _Inputs
    prompt_name: _PromptName = None
    normalize: StrictBool = True
    dimensions: _Dimensions = None
    truncate: StrictBool | None = Field(None, description="Has no effect: no input is truncated.")
    truncation_direction: Literal["left", "right", "Left", "Right"] = "right"


class TokenizeRequest(BaseModel):
    inputs: Annotated[
        list[str], PlainValidator(_parse_texts, json_schema_input_type=str | list[str])
    ]
    prompt_name: _PromptName = None
    add_special_tokens: StrictBool = True


class OpenAICompatRequest(BaseModel):
    input: _Inputs
    model: str | None = Field(None, description="Selects the model, if the server has several.")
    dimensions: _Dimensions = None
    encoding_format: Literal["float", "base64"] = "float"
    user: str | None = Field(None, description="Has no effect.")


class OpenAICompatEmbedding(BaseModel):
    object: Literal["embedding"]
    embedding: list[float] | str
    index: int


class OpenAICompatResponse(BaseModel):
    object: Literal["list"]
    data: list[OpenAICompatEmbedding]
    model: str
    usage: Usage


class SimpleToken(BaseModel):
    id: int
    text: str
    special: bool
    start: int | None = Field(description="In UTF-8 bytes, from the start of the prefix.")
    stop: int | None


class Info(BaseModel):
    model_id: str
    model_sha: str | None
    model_dtype: str
    served_model_name: str
    model_type: dict[str, dict[str, str]]
    max_concurrent_requests: int
    max_input_length: int = Field(description="A longer input takes several forward passes.")
    max_batch_tokens: int
    max_batch_requests: None = None
    max_client_batch_size: int
    auto_truncate: bool
    tokenization_workers: int
    version: str
    sha: None = None
    docker_label: None = None
