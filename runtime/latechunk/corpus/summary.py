"""The counters of an embedding job, and their formatting."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

_LISTED_NAMES = 10


@dataclass
class NameSample:
    """A count of documents, with the first few names."""

    count: int = 0
    names: list[str] = field(default_factory=list)

    def add(self, name: str) -> None:
        self.count += 1
        if len(self.names) < _LISTED_NAMES:
            self.names.append(name)

    def format_names(self) -> str:
        unlisted_count = self.count - len(self.names)
        return ", ".join(self.names) + (f" and {unlisted_count:,} more" if unlisted_count else "")


@dataclass
class JobSummary:
    embedded: Counter[str] = field(default_factory=Counter)
    """The number of documents by `DocumentUpdate.reason`."""
    unchanged_count: int = 0
    metadata_count: int = 0
    """The number of documents whose metadata alone has changed."""
    empty_count: int = 0
    skipped_count: int = 0
    chunk_count: int = 0
    token_count: int = 0
    seconds: float = 0
    duplicates: NameSample = field(default_factory=NameSample)
    missing: NameSample = field(default_factory=NameSample)
    orphaned: NameSample = field(default_factory=NameSample)
    """Their local file was deleted, and no input path covers it."""
    unsourced: NameSample = field(default_factory=NameSample)
    column_types: dict[str, str] = field(default_factory=dict)
    """The index's metadata columns."""

    @property
    def tokens_per_second(self) -> float:
        return self.token_count / max(self.seconds, 1e-9)

    def format_lines(self, index_name: str, is_pruned: bool) -> Iterator[str]:
        """Yield the summary for `index_name`. `is_pruned` is the value of --prune."""
        embedded = self.embedded
        yield (
            f"Embedded {embedded.total():,} documents into {index_name}: "
            f"{self.chunk_count:,} chunks, {self.token_count:,} tokens, "
            f"{self.tokens_per_second:,.0f} tokens/s."
        )
        reasons = [
            "new",
            "changed",
            *(reason for reason in ("renamed", "stale") if embedded[reason]),
        ]
        yield (
            "".join(f"{embedded[reason]:,} {reason}, " for reason in reasons)
            + f"{self.metadata_count:,} with new metadata, " * bool(self.metadata_count)
            + f"{self.unchanged_count:,} unchanged, {self.missing.count:,} missing, "
            f"{self.skipped_count:,} skipped."
        )
        if self.column_types:
            columns = (f"{name} ({type_name})" for name, type_name in self.column_types.items())
            yield f"Metadata columns: {', '.join(columns)}."
        if self.empty_count:
            yield f"{self.empty_count:,} of those embedded had no text, and so have no rows."
        missing_action = "deleted" if is_pruned else "kept (--prune deletes them)"
        for sample, description in (
            (self.missing, f"Missing from the input, and {missing_action}"),
            (self.duplicates, "Already stored from another source, with the same name and text"),
            (
                self.orphaned,
                "Kept, though their files were deleted (see `latechunk delete --source`)",
            ),
            (self.unsourced, "Kept, with no recorded source (see `latechunk delete --no-source`)"),
        ):
            if sample.count:
                yield f"{description}: {sample.format_names()}"
