"""Seeded random checkpoints in a real model's exact layout.

They test numerical parity, speed and memory, but not int8 accuracy or retrieval quality.
"""

from latechunk_export.stand_in.writer import write_stand_in

__all__ = ["write_stand_in"]
