# docker compose -f compose.yaml -f compose/gpu.yaml up --scale worker=4
services:
  worker:
    image: tokenmill-worker-gpu # or the CPU's image would be taken for it
    build:
      dockerfile: compose/gpu.Dockerfile
      args:
        FLASH_ATTN: ${FLASH_ATTN:-0}
    environment:
      # Every replica sees all GPUs, and takes those that no other has locked here.
      GPU_LOCK_DIR: /data/gpus
      NUM_SHARD: ${NUM_SHARD:-1}
    shm_size: 1gb # NCCL's
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
