"""The Triton model: a proxy that forwards requests to the engine process.

`latechunk deploy` copies these modules into the model repository. They run on Triton's Python,
3.10 or later with numpy 1 or 2, so they import no other library and no latechunk module.
"""
