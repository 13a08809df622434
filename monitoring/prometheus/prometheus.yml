global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

# One for each hybridpca job. Its name is what the dashboards select by.
scrape_configs:
  - job_name: hybridpca
    static_configs:
      - targets: ["127.0.0.1:9464"]
