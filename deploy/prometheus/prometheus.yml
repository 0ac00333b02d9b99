global:
  scrape_interval: 5s

scrape_configs:
  - job_name: trunkline
    static_configs:
      - targets: ["trunkline:8002"]
