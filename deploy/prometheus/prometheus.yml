global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: winnow
    static_configs:
      - targets: ["winnow:9464"]
