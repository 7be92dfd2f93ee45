apiVersion: v2
name: latechunk
description: Contextual embeddings on NVIDIA Triton, in a pool for queries and one for documents
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
