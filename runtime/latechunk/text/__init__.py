"""From text to token sequences: chunks, tokens and spans, windows."""
