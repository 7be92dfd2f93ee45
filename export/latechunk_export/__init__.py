"""Export a checkpoint to a bundle."""

from latechunk.errors import require_extra

with require_extra("cpu"):
    from latechunk_export.exporter import export
    from latechunk_export.stand_in import write_stand_in

__all__ = ["export", "write_stand_in"]
