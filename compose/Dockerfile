# One image for the API and the workers. Build it from the repository's root.
FROM python:3.11-slim

WORKDIR /src
COPY constraints.txt .
# Give PyTorch's index of CPU builds for a smaller image: its default build brings gigabytes of CUDA.
ARG TORCH_INDEX_URL=""
RUN pip install --no-cache-dir --no-deps -c constraints.txt ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch \
    && pip install --no-cache-dir -c constraints.txt torch
COPY . .
RUN pip install --no-cache-dir -c constraints.txt . \
    && useradd --uid 1000 --create-home tokenmill \
    && install -d -o tokenmill -g tokenmill /data

USER 1000
WORKDIR /data
ENV HOSTNAME=0.0.0.0 HF_HOME=/data XDG_CACHE_HOME=/data/cache
EXPOSE 3000
ENTRYPOINT ["tokenmill"]
CMD ["api"]
