# `docker compose up` serves the example models, with Prometheus at http://127.0.0.1:9090.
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

volumes:
  kernel-cache:
  prometheus-data:
