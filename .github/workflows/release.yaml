# Needs the variables REGISTRY, REGISTRY_USER and TORCH_INDEX_URL (of CPU builds), and the secret REGISTRY_TOKEN.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # for Redis, docker-compose and actionlint
      - name: The tag names the version
        run: test "$GITHUB_REF_NAME" = "v$(python -c 'import common; print(common.VERSION)')"
      - run: .ci/run
        env:
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_INDEX_URL }}

  images:
    needs: test
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { file: compose/Dockerfile, suffix: "", runner: ubuntu-latest }
          # CUDA's toolkit and torch's GPU build may need more disk than the default runner has.
          - { file: compose/gpu.Dockerfile, suffix: -gpu, runner: "${{ vars.LARGE_RUNNER || 'ubuntu-latest' }}" }
    steps:
      - uses: actions/checkout@v5
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ vars.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_TOKEN }}
      - id: names
        uses: docker/metadata-action@v5
        with:
          images: ${{ vars.REGISTRY }}/${{ github.repository }}
          flavor: suffix=${{ matrix.suffix }},onlatest=true
          tags: |
            type=semver,pattern={{version}}
            type=semver,pattern={{major}}.{{minor}}
      - uses: docker/build-push-action@v6
        with:
          context: .
          file: ${{ matrix.file }}
          build-args: TORCH_INDEX_URL=${{ vars.TORCH_INDEX_URL }}
          push: true
          tags: ${{ steps.names.outputs.tags }}
          labels: ${{ steps.names.outputs.labels }}
