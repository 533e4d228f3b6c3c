# Kiln without a card: the two servers, workers that prepare, Ray nodes, and rehearsals on the CPU backend.
#   docker build -f infra/cpu.Dockerfile -t kiln-cpu .
FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python -m venv /opt/kiln
ENV PATH=/opt/kiln/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source

# An index with torch's CPU build saves gigabytes of CUDA libraries.
ARG PIP_EXTRA_INDEX_URL
COPY requirements.lock ./
RUN pip install --constraint requirements.lock torch && pip install --no-deps --requirement requirements.lock

COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE ./
COPY cli cli
COPY api api
COPY flows flows
COPY tasks tasks
COPY serving serving
COPY core core
COPY kernels kernels
RUN pip install --no-deps --no-build-isolation .

FROM python:3.11-slim-bookworm
COPY --from=build /opt/kiln /opt/kiln
RUN useradd --create-home kiln
USER kiln
WORKDIR /home/kiln
# Prefect's worker and the servers start before Kiln could switch their telemetry off.
ENV PATH=/opt/kiln/bin:$PATH DO_NOT_TRACK=1 MLFLOW_DISABLE_TELEMETRY=true RAY_USAGE_STATS_ENABLED=0
CMD ["kiln", "doctor"]
