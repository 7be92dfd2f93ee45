# From the repository's root: docker build -f deploy/Dockerfile -t latechunk .
# The base must be Ubuntu 26.04 or another system whose apt has Python 3.14.
ARG TRITON=nvcr.io/nvidia/tritonserver:26.12-py3
FROM ${TRITON}

# For a `cuda` bundle use "cuda,server,otel", and for a `cpu` one "cpu,server,otel".
ARG EXTRAS=cpu,w8a8,server,otel

# The image sets PYTHONPATH to its DALI backend's packages, which would shadow the engine's.
ENV PYTHONPATH=

# The PyTorch engine compiles its kernels' launchers at warm-up.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3.14-dev python3.14-venv \
    && rm -rf /var/lib/apt/lists/*

COPY . /tmp/source
RUN python3.14 -m venv /opt/latechunk \
    && /opt/latechunk/bin/pip install --no-cache-dir "/tmp/source[${EXTRAS}]" \
    && rm -rf /tmp/source

# Last on PATH: Triton's backend embeds the first Python on it, which must remain the image's.
ENV PATH=$PATH:/opt/latechunk/bin HOME=/tmp USER=latechunk
USER 10001:10001
EXPOSE 8001 8002 8080
ENTRYPOINT ["/opt/latechunk/bin/latechunk"]
CMD ["serve", "/bundle", "--host", "0.0.0.0"]
