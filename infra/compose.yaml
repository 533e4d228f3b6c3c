# Prefect and MLflow on PostgreSQL and S3, with a worker for each pool. docs/clusters.md says how to use it.
name: kiln

x-kiln: &kiln
  image: kiln-cpu
  pull_policy: never # the name means something only on this host
  init: true
  restart: unless-stopped

x-postgres-login: &postgres-login
  PGHOST: postgres
  PGUSER: kiln
  PGPASSWORD: ${POSTGRES_PASSWORD:?run infra/make-env}

x-s3-login: &s3-login
  AWS_ACCESS_KEY_ID: kiln
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run infra/make-env}

x-client-settings: &client-settings
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_API_AUTH_STRING: kiln:${PREFECT_PASSWORD:?run infra/make-env}
  # Links are for a browser, which knows no container's name.
  PREFECT_UI_URL: ${PREFECT_UI_URL:-http://localhost:4200}
  KILN_MLFLOW_UI_URL: ${KILN_MLFLOW_UI_URL:-http://localhost:5000}
  MLFLOW_TRACKING_URI: http://mlflow:5000
  MLFLOW_TRACKING_USERNAME: kiln
  MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?run infra/make-env}
  # Otherwise MLflow sends its clients to the store, which only the servers can reach.
  MLFLOW_ENABLE_PROXY_MULTIPART_DOWNLOAD: "false"
  MLFLOW_ENABLE_PROXY_MULTIPART_UPLOAD: "false"
  HF_TOKEN:

x-worker: &worker
  <<: *kiln
  environment: *client-settings
  stop_grace_period: 2m
  depends_on:
    deploy: { condition: service_completed_successfully }
    mlflow: { condition: service_healthy }

x-inputs: &inputs ${KILN_INPUTS:-./inputs}:/inputs:ro

x-patience: &patience
  interval: 5s
  start_period: 3m

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: kiln
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run infra/make-env}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    networks: [stores]
    healthcheck:
      <<: *patience
      test: [CMD, pg_isready, --host=127.0.0.1, --username=kiln]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 port asks for a login, so the others stay inside the container.
    command: >-
      server -dir=/data -ip=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0
      -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0
    environment: *s3-login
    volumes: [s3:/data]
    networks: [stores]
    healthcheck:
      <<: *patience
      test: [CMD, wget, -qO-, "http://127.0.0.1:8333/healthz"]

  prefect:
    <<: *kiln
    build:
      context: ..
      dockerfile: infra/cpu.Dockerfile
      args: [PIP_EXTRA_INDEX_URL]
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      <<: *postgres-login
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg:///prefect
      PREFECT_SERVER_API_AUTH_STRING: kiln:${PREFECT_PASSWORD:?run infra/make-env}
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://localhost:4200,http://127.0.0.1:4200
      PREFECT_SERVER_EVENTS_CAUSAL_ORDERING: kiln.tasks.servers.prefect_ordering
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/kiln/ui
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
    ports: ["127.0.0.1:4200:4200"]
    networks: [default, stores]
    depends_on:
      postgres: { condition: service_healthy }
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]

  mlflow:
    <<: *kiln
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --workers ${MLFLOW_WORKERS:-4} --app-name basic-auth
      --backend-store-uri postgresql:///mlflow --artifacts-destination s3://kiln
      --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
    environment:
      <<: [*postgres-login, *s3-login]
      AWS_DEFAULT_REGION: us-east-1
      AWS_EC2_METADATA_DISABLED: "true"
      MLFLOW_S3_ENDPOINT_URL: http://s3:8333
      MLFLOW_AUTH_CONFIG_PATH: /etc/mlflow-auth.ini
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?run infra/make-env}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?run infra/make-env}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_ENABLE_AI_GATEWAY: "false"
      MLFLOW_MODEL_CATALOG_URI: ""
    volumes: [./mlflow-auth.ini:/etc/mlflow-auth.ini:ro]
    ports: ["127.0.0.1:5000:5000"]
    networks: [default, stores]
    depends_on:
      postgres: { condition: service_healthy }
      s3: { condition: service_healthy }
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]

  # Before any worker: one that finds no pool creates it, with the command among its job variables.
  deploy:
    <<: *kiln
    restart: "no"
    command: kiln deploy ${KILN_RECIPE:-} --prepare-pool cpu --serve-pool gaudi
    environment:
      <<: *client-settings
      KILN_WEBHOOK_URL:
    volumes: [*inputs]
    depends_on:
      prefect: { condition: service_healthy }

  prepare:
    <<: *worker
    command: prefect worker start --pool cpu --limit 1
    environment:
      <<: *client-settings
      # The operator's own, for traffic under s3://.
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
      AWS_DEFAULT_REGION:
      AWS_ENDPOINT_URL:
    volumes: [prepare:/home/kiln, *inputs]

  serve:
    <<: *worker
    profiles: [gaudi]
    image: kiln-gaudi
    build:
      context: ..
      dockerfile: infra/gaudi.Dockerfile
      args: [GAUDI_BASE]
    command: prefect worker start --pool gaudi --limit 1
    environment:
      <<: *client-settings
      HABANA_VISIBLE_DEVICES: ${HABANA_VISIBLE_DEVICES:-all}
      KILN_HOME: /state/kiln
      HF_HOME: /state/huggingface
    volumes:
      - serve:/state
      - /tmp/kiln-card-locks:/tmp/kiln-card-locks # shared with any other Kiln on the host
      - *inputs
    runtime: habana
    ipc: host
    cap_add: [SYS_NICE]

  # Takes the pool's runs on the CPU backend, where there is no card.
  rehearse:
    <<: *worker
    profiles: [rehearsal]
    command: prefect worker start --pool gaudi --limit 1
    volumes: [rehearse:/home/kiln, *inputs]
    shm_size: 1gb

networks:
  stores:
    internal: true

volumes:
  postgres:
  s3:
  prepare:
  serve:
  rehearse:
