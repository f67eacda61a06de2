# docker compose up --scale worker=3
name: tokenmill

x-tokenmill: &tokenmill
  build:
    context: ..
    dockerfile: compose/Dockerfile
    args:
      TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
  environment:
    REDIS_URL: redis://redis:6379
    MODEL_ID: ${MODEL_ID:-HuggingFaceTB/SmolLM2-135M-Instruct}
    REVISION: ${REVISION:-}
    HF_TOKEN: ${HF_TOKEN:-}
    API_KEY: ${API_KEY:-}
    THREADS: ${THREADS:-}
  volumes:
    - models:/data
  depends_on:
    redis:
      condition: service_healthy
  restart: unless-stopped
  stop_grace_period: 100s # more than --graceful-termination-timeout

services:
  redis:
    image: redis:7.4-alpine
    command: [redis-server, --appendonly, "yes", --save, ""]
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      retries: 30
    restart: unless-stopped

  api:
    <<: *tokenmill
    command: [api]
    ports:
      - ${LISTEN:-127.0.0.1:3000}:3000

  worker:
    <<: *tokenmill
    command: [worker]

volumes:
  models:
  redis:
