"""`latechunk gpu-suite`: the GPU engine's checks and figures, in one bounded run."""
