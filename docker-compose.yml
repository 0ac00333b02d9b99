# `docker compose up` serves the example models. The console is at http://127.0.0.1:8000, Prometheus at
# http://127.0.0.1:9090, and Grafana's dashboard at http://127.0.0.1:3000.
name: trunkline

x-hardened: &hardened
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  trunkline:
    <<: *hardened
    build:
      context: .
      target: examples
    ports:
      - 127.0.0.1:8000:8000 # HTTP
      - 127.0.0.1:8001:8001 # gRPC
      - 127.0.0.1:8002:8002 # metrics
    volumes:
      - kernel-cache:/var/cache/trunkline
      # To serve your own models, add: - ./models:/models:ro
    # Longer than the server takes to finish the requests it has accepted.
    stop_grace_period: 60s

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus-data:/prometheus

  grafana:
    <<: *hardened
    image: grafana/grafana:12.1.0
    ports:
      - 127.0.0.1:3000:3000
    environment:
      # Anyone who reaches the port may look, and nobody can sign in, so there is no default password to forget.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/trunkline.json
      # Nothing calls home.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana-data:/var/lib/grafana
    tmpfs: [/tmp]

volumes:
  grafana-data:
  kernel-cache:
  prometheus-data:
