"""Resolve the document and query prefixes. The path of a checkpoint has no effect on them."""

from typing import NamedTuple

from latechunk.core.prompts import DOCUMENT_PROMPT_NAMES, QUERY_PROMPT_NAMES, normalize_prompt_name
from latechunk.errors import LatechunkError
from latechunk_export.checkpoint import Checkpoint

NOMIC_MODEL_ID = r"nomic-ai/modernbert-embed[\w.-]*"

_CONFIG_FILE = "config_sentence_transformers.json"


class Prefixes(NamedTuple):
    document: str
    query: str


_E5_NAME = r"\be5-(?:small|base|large)(?!.*instruct)[\w.-]*"
# These models' cards state their prefixes, which their files may omit. Each row has a pattern for
# the Hub id, and one for `_name_or_path`: that may be a path, so the publisher must match too.
_MODEL_CARD_PREFIXES = [
    (NOMIC_MODEL_ID, NOMIC_MODEL_ID, "search_document: ", "search_query: "),
    (rf".*/.*{_E5_NAME}", rf"intfloat/[\w-]*{_E5_NAME}", "passage: ", "query: "),
    (r"nvidia/nemotron-3-embed.*", r"nvidia/nemotron-3-embed[\w.-]*", "passage: ", "query: "),
]


def resolve_prefixes(checkpoint: Checkpoint) -> Prefixes:
    """Return each prefix from the checkpoint's prompts, or else from its model id, or else empty.

    Raises:
        LatechunkError: A prompt's role is unknown, and documents or queries have no prefix.
    """
    config = checkpoint.read_json(_CONFIG_FILE) if checkpoint.has_file(_CONFIG_FILE) else {}
    prompts = config.get("prompts") or {}
    default_name = config.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(
        isinstance(p, str | None) for p in prompts.values()
    ):
        raise LatechunkError(
            f"prompts in {checkpoint.directory / _CONFIG_FILE} must map names to text"
        )
    if default_name is not None and default_name not in list(prompts):
        raise LatechunkError(
            f"default_prompt_name={default_name!r} in {checkpoint.directory / _CONFIG_FILE} is not "
            f"one of its prompts: {list(prompts)}"
        )
    # sentence-transformers saves an empty "query" and "document" for a model that has no prompts.
    by_name = {normalize_prompt_name(name): prompt for name, prompt in prompts.items() if prompt}
    unknown_names = [
        name
        for name, prompt in prompts.items()
        if prompt and normalize_prompt_name(name) not in DOCUMENT_PROMPT_NAMES + QUERY_PROMPT_NAMES
    ]
    default_prompt = prompts[default_name] if default_name in unknown_names else ""
    fallback = _find_model_card_prefixes(checkpoint)

    def resolve_prefix(names: tuple[str, ...], option: str | None, fallback_prefix: str) -> str:
        prompt: str = next((by_name[name] for name in names if name in by_name), default_prompt)
        is_declared_empty = len(by_name) > len(unknown_names) and names[0] in prompts
        if (
            unknown_names
            and not (prompt or fallback_prefix or is_declared_empty)
            and option is None
        ):
            raise LatechunkError(
                f"{checkpoint.source} has no {names[0]} prompt, and the role of its prompts "
                f"{ ({name: prompts[name] for name in unknown_names}) } is unknown: pass "
                "--document-prefix and --query-prefix, with '' for no prefix"
            )
        return prompt or fallback_prefix

    return Prefixes(
        resolve_prefix(DOCUMENT_PROMPT_NAMES, checkpoint.document_prefix, fallback.document),
        resolve_prefix(QUERY_PROMPT_NAMES, checkpoint.query_prefix, fallback.query),
    )


def _find_model_card_prefixes(checkpoint: Checkpoint) -> Prefixes:
    for hub_pattern, config_pattern, *prefixes in _MODEL_CARD_PREFIXES:
        if checkpoint.matches_model_id(hub_pattern, config_pattern):
            return Prefixes(*prefixes)
    return Prefixes("", "")
