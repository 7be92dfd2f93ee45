"""Run latechunk and its baselines, each in a worker process.

Optimum and vLLM run in separate environments without latechunk, so the modules that their workers
import may depend only on numpy and on the baseline's libraries.
"""
