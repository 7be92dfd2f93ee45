"""The request schema: the union of OpenAI's, Perplexity's and Voyage's fields."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

from fastapi import HTTPException
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictStr,
    ValidationError,
    field_validator,
    model_validator,
)

from latechunk.core.requests import EmbeddingParams, ModelInfo, Task
from latechunk.server.parameters import resolve_request_params

MAX_INPUTS = 2048
MAX_CHUNKS = 16_384

_DEFAULT_AUTO_CHUNK_TOKENS = 512

Input = StrictStr | list[StrictStr] | list[list[StrictStr]]
InputType = Literal["query", "document"]
Encoding = Literal["float", "base64", "base64_int8", "base64_binary"]
OutputType = Literal["float", "int8", "uint8", "binary", "ubinary"]


class EmbeddingRequest(BaseModel):
    # A misspelled `input_type` or `dimensions` would otherwise silently change the vectors.
    model_config = ConfigDict(extra="forbid")

    model: str = Field(description="The model's name or an alias, as `/v1/models` lists them.")
    input: Input | None = Field(None, description="A text, texts, or documents as lists of chunks.")
    inputs: Input | None = Field(None, description="Voyage's name for `input`.")
    input_type: InputType | None = Field(
        None, description="Default: the suffix of `model`, or document, or query on a query server."
    )
    dimensions: int | None = Field(None, description="A Matryoshka dimension of the model.")
    output_dimension: int | None = Field(None, description="Voyage's name for `dimensions`.")
    window: int | None = Field(None, description="The maximum tokens in one forward pass.")
    encoding_format: Encoding | None = None
    output_dtype: OutputType | None = None
    enable_auto_chunking: bool = Field(False, description="Split each text into chunks.")
    chunk_size: Annotated[int, Field(ge=1)] | Literal["sentence", "paragraph"] | None = Field(
        None, description="The maximum tokens per chunk, `sentence` or `paragraph`."
    )
    return_offsets: bool = Field(False, description="Add each chunk's `start` and `end`.")
    chunk_overlap: Literal[0] | None = Field(None, description="Chunks never overlap.")
    truncation: bool | None = Field(None, description="Has no effect: no input is truncated.")
    user: str | None = Field(None, description="Has no effect.")

    @field_validator("input", "inputs", mode="before")
    @classmethod
    def _validate_input(cls, value: Any) -> Any:
        """Run before pydantic, which would report an error per item and per union member."""
        items = value if isinstance(value, list) else [value]
        is_nested = all(isinstance(item, list) for item in items)
        texts = [text for item in items for text in item] if is_nested else items
        _validate_count(len(items), MAX_INPUTS, "inputs")
        _validate_count(len(texts), MAX_CHUNKS, "chunks")
        if value is not None and not all(isinstance(text, str) for text in texts):
            raise ValueError(
                "expected a string, strings, or lists of strings. Token ids are not supported."
            )
        return value

    @field_validator("chunk_size", mode="wrap")
    @classmethod
    def _validate_chunk_size(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:  # its first error describes only one member of the union
            raise ValueError("expected sentence, paragraph or an integer of at least 1") from None

    @model_validator(mode="after")
    def _validate_field_combinations(self) -> Self:
        if (self.input is None) == (self.inputs is None):
            raise ValueError("exactly one of input and inputs is required")
        if self.dimensions is not None and self.output_dimension not in (None, self.dimensions):
            raise ValueError(
                f"dimensions={self.dimensions} contradicts output_dimension={self.output_dimension}"
            )
        if self.output_dtype and self.encoding_format in ("base64_int8", "base64_binary"):
            raise ValueError(
                f"encoding_format={self.encoding_format} cannot be combined with output_dtype"
            )
        if self.chunk_size and not self.enable_auto_chunking:
            raise ValueError("chunk_size requires enable_auto_chunking")
        return self

    def resolve_input_type(self, implied_type: InputType | None, default_type: InputType) -> None:
        """Set and validate `input_type`, given the `implied_type` of the model name's suffix."""
        if implied_type and self.input_type not in (None, implied_type):
            raise HTTPException(400, f"input_type={self.input_type} contradicts model={self.model}")
        self.input_type = self.input_type or implied_type or default_type
        if self.task == "queries" and self.is_nested and any(len(item) != 1 for item in self.items):
            raise HTTPException(400, "a query is one text, and cannot be a list of chunks")
        if self.task == "queries" and self.enable_auto_chunking:
            raise HTTPException(400, "enable_auto_chunking requires input_type=document")

    def resolve_params(self, info: ModelInfo, *, is_nested: bool) -> EmbeddingParams:
        """Return the parameters for the model `info`. `is_nested` selects a vector per chunk."""
        window = self.window
        if window is None and not is_nested:  # an unchunked text has no context to limit
            window = info.long_window
        dimensions = self.output_dimension if self.dimensions is None else self.dimensions
        chunk_size = max_chunks = None
        if self.enable_auto_chunking:  # only the engine can count the chunks that it creates
            chunk_size, max_chunks = self.chunk_size or _DEFAULT_AUTO_CHUNK_TOKENS, MAX_CHUNKS
        return resolve_request_params(info, self.task, dimensions, window, chunk_size, max_chunks)

    @property
    def items(self) -> list[Any]:
        value = self.inputs if self.input is None else self.input
        return value if isinstance(value, list) else [value]

    @property
    def is_nested(self) -> bool:
        return any(isinstance(item, list) for item in self.items)

    @property
    def task(self) -> Task:
        return "queries" if self.input_type == "query" else "documents"

    def get_texts(self) -> list[str]:
        """Return each input as one text."""
        return ["".join(item) for item in self.items]

    def get_inputs(self) -> Sequence[str | list[str]]:
        """Return the inputs as `Embedder` takes them. Without auto-chunking a text is one chunk."""
        if self.task == "queries":
            return self.get_texts()
        if self.enable_auto_chunking:  # adapters flatten the response, so "" needs a vector too
            return [text or [""] for text in self.get_texts()]
        return self.items if self.is_nested else [[text] for text in self.items]


def _validate_count(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise HTTPException(413, f"the request has {count:,} {unit}, and the limit is {limit:,}")
