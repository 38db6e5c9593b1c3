# Winnow, Prometheus and Grafana, for this host alone. Add compose.gpu.yaml to use a GPU.
services:
  winnow:
    build: ..
    image: winnow
    command: [--allow_unauthenticated, "--memory=${WINNOW_MEMORY:-8GiB}", --audit_rate=0.001]
    ports: ["127.0.0.1:50051:50051"]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 330s # Above --drain_timeout.

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/winnow.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/dashboard.json:/etc/winnow.json:ro
