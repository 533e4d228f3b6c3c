# Kiln on Intel's vLLM image for Gaudi. Choose the one that matches the hosts' driver.
#   docker build -f infra/gaudi.Dockerfile --build-arg GAUDI_BASE=IMAGE -t kiln-gaudi .
ARG GAUDI_BASE
FROM ${GAUDI_BASE}
# Asked for both at once, pip succeeds if it finds either.
RUN python3 -m pip show --quiet vllm-gaudi && python3 -m pip show --quiet habana-torch-plugin \
    || { echo "GAUDI_BASE must be an image with vllm-gaudi and Intel's torch." >&2; exit 1; }

WORKDIR /tmp/source
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE requirements.lock ./
COPY cli cli
COPY api api
COPY flows flows
COPY tasks tasks
COPY serving serving
COPY core core
COPY kernels kernels
# Intel's packages stay as they are. Prefect, MLflow and Ray get the versions of the servers and the other nodes.
RUN { python3 -m pip list --format=freeze | grep -iE '^(torch|vllm|habana|transformers|compressed.tensors|fastapi)'; \
      grep -E '^(prefect|mlflow|ray)[=-]' requirements.lock; } >pins.txt \
    && python3 -m pip install --no-cache-dir --constraint pins.txt ".[hpu,ray,tasks]" \
    && rm -r /tmp/source

WORKDIR /root
# Prefect's worker starts before Kiln could switch its telemetry off.
ENV DO_NOT_TRACK=1 MLFLOW_DISABLE_TELEMETRY=true RAY_USAGE_STATS_ENABLED=0
# The base image starts a server of its own.
ENTRYPOINT []
CMD ["kiln", "doctor"]
