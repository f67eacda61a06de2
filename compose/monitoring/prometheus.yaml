scrape_configs:
  - job_name: tokenmill
    scrape_interval: 5s
    # Every API, since each holds a share of the counts.
    dns_sd_configs:
      - names: [api]
        type: A
        port: 3000
