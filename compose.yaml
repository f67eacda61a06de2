# So that `docker compose up` works from here too.
name: tokenmill
include:
  - compose/compose.yaml
