"""The bundle format: manifest, cost model, canary and loader."""
