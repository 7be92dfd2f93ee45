"""The response schema, and each vendor's vector encodings."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import orjson
from pydantic import BaseModel, Field

from latechunk.core.literals import Dtype
from latechunk.core.requests import EmbedResponse, Task
from latechunk.frontend.outputs import Embedding, OutputCollector
from latechunk.server.http.schemas import EmbeddingRequest, InputType, OutputType
from latechunk.utils.array_types import Array

_DTYPES: dict[OutputType, Dtype] = {
    "float": "float32",
    "int8": "int8",
    "uint8": "int8",
    "binary": "binary",
    "ubinary": "binary",
}
_OFFSET_DTYPES = {"uint8": np.uint8, "binary": np.int8}  # Voyage shifts these by 128
_PERPLEXITY_OUTPUT_TYPES: dict[str | None, OutputType] = {
    "base64_int8": "int8",
    "base64_binary": "ubinary",
}


class Vector(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="An array, or little-endian values in base64.")
    text: str | None = Field(None, description="The chunk, with `enable_auto_chunking`.")
    start: int | None = Field(None, description="In code points, with `return_offsets`.")
    end: int | None = Field(None, description="Exclusive, with `return_offsets`.")


class DocumentVectors(BaseModel):
    object: Literal["list"]
    index: int
    data: list[Vector]


class Usage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class EmbeddingResponse(BaseModel):
    """The response body. It is for OpenAPI only: instantiating it would be slow."""

    object: Literal["list"]
    model: str
    fingerprint: str = Field(description="Identifies the vector space.")
    revision: str | None = Field(description="The checkpoint's commit, if it came from the Hub.")
    precision: str
    window: int = Field(description="The window that this request used.")
    input_type: InputType
    data: list[Vector] | list[DocumentVectors]
    usage: Usage


@dataclass(frozen=True)
class VectorEncoding:
    output_type: OutputType
    is_base64: bool

    @classmethod
    def from_request(cls, request: EmbeddingRequest, *, is_perplexity: bool) -> Self:
        """Return the encoding of `request`. The default is `base64_int8` if `is_perplexity`."""
        default = "base64_int8" if is_perplexity and not request.output_dtype else "float"
        encoding = request.encoding_format or default
        return cls(
            _PERPLEXITY_OUTPUT_TYPES.get(encoding) or request.output_dtype or "float",
            encoding != "float",
        )

    @property
    def dtype(self) -> Dtype:
        return _DTYPES[self.output_type]

    def encode_vectors(self, embedding: Embedding) -> list[Any]:
        """Return each vector of `embedding` as an array or a base64 string."""
        vectors = embedding.vectors
        if self.output_type in _OFFSET_DTYPES:
            vectors = (vectors.view(np.uint8) ^ 0x80).view(_OFFSET_DTYPES[self.output_type])
        return encode_rows(vectors, self.is_base64)


def encode_rows(vectors: Array, is_base64: bool) -> list[Any]:
    return [base64.b64encode(row.tobytes()).decode() if is_base64 else row for row in vectors]


def create_vector_item(index: int, row: Any) -> dict[str, Any]:
    return {"object": "embedding", "index": index, "embedding": row}


def create_usage(token_count: int) -> dict[str, int]:
    return {"prompt_tokens": token_count, "total_tokens": token_count}


def render_response(
    request: EmbeddingRequest,
    encoding: VectorEncoding,
    metadata: Mapping[str, Any],
    response: EmbedResponse,
    *,
    is_nested: bool,
) -> bytes:
    """Serialize the engine's `response` in `encoding` as the `EmbeddingResponse` to `request`.

    Args:
        metadata: Additional top-level fields.
        is_nested: Whether each input gets a list of vectors instead of one vector.
    """
    embeddings = _collect_embeddings(response, request.task, encoding.dtype)
    data = []
    for index, (text, embedding) in enumerate(zip(request.get_texts(), embeddings, strict=True)):
        chunks = [create_vector_item(*row) for row in enumerate(encoding.encode_vectors(embedding))]
        for chunk, (start, end) in zip(chunks, embedding.spans, strict=True):
            if request.enable_auto_chunking:
                chunk["text"] = text[start:end]
            if request.return_offsets:
                chunk["start"], chunk["end"] = start, end
        item = {"object": "list", "index": index, "data": chunks} if is_nested else chunks[0]
        data.append(item | {"index": index})
    usage = create_usage(sum(embedding.tokens for embedding in embeddings))
    body = {"object": "list", "model": request.model, **metadata, "data": data, "usage": usage}
    return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)


def _collect_embeddings(response: EmbedResponse, task: Task, dtype: Dtype) -> list[Embedding]:
    collector = OutputCollector(task, dtype)
    return [
        output
        for result in response
        for output in collector.add_result(result, last=True)
        if isinstance(output, Embedding)
    ]
