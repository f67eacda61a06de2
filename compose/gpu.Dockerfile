# The image for NVIDIA GPUs. Build it from the repository's root.
# The version of CUDA is that of torch's default build, and needs driver 580 or later on the host.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS build

RUN apt-get update && apt-get install -y --no-install-recommends python3-venv python3-dev git \
    && python3 -m venv /opt/tokenmill
ENV PATH=/opt/tokenmill/bin:$PATH
WORKDIR /src
COPY constraints.txt .
RUN pip install --no-cache-dir -c constraints.txt torch numpy ninja packaging psutil setuptools wheel
# `--build-arg FLASH_ATTN=1` adds flash-attn. If its makers have no wheel for this torch, it is compiled: that takes
# hours, and gigabytes for each job.
ARG FLASH_ATTN=0
ARG MAX_JOBS=4
ARG FLASH_ATTN_CUDA_ARCHS="80;90"
RUN if [ "$FLASH_ATTN" = 1 ]; then pip install --no-cache-dir --no-build-isolation -c constraints.txt flash-attn; fi
COPY . .
RUN pip install --no-cache-dir -c constraints.txt .

FROM nvidia/cuda:13.0.1-base-ubuntu24.04

# Triton compiles a small launcher for each kernel. Redis is the private one of `serve`.
RUN apt-get update && apt-get install -y --no-install-recommends python3-dev gcc libc6-dev ca-certificates redis-server \
    && rm -r /var/lib/apt/lists/* \
    && install -d -o 1000 -g 1000 /data
COPY --from=build /opt/tokenmill /opt/tokenmill
COPY compose/entrypoint.sh /entrypoint.sh

WORKDIR /data
ENV PATH=/opt/tokenmill/bin:$PATH HF_HOME=/data XDG_CACHE_HOME=/data/cache TRITON_CACHE_DIR=/data/cache/triton
# Redis's files stay out of /data, which several containers may share.
ENV HOSTNAME=0.0.0.0 DATA_DIR=/tmp/tokenmill
# The role is the command of a container that is given a Redis but no command.
ENV IMAGE_ROLE=worker TOKENMILL_PORT_FILE=/tmp/tokenmill-port
EXPOSE 80 3000
ENTRYPOINT ["sh", "/entrypoint.sh"]
