apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, scaling.yaml]
labels:
  - pairs: {app.kubernetes.io/name: trunkline}
    includeSelectors: true
configMapGenerator:
  - name: trunkline
    literals:
      - TRUNKLINE_LOG_FORMAT=json
      # A pod that is ending still gets requests until every node has heard of it.
      - TRUNKLINE_SHUTDOWN_DELAY_SECS=10
      - TRUNKLINE_EXIT_TIMEOUT_SECS=30
      # A Service balances connections, so gRPC clients must connect again for a new pod to get any traffic.
      - TRUNKLINE_GRPC_MAX_CONNECTION_AGE_SECS=120
