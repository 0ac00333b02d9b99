apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: trunkline
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: onnx, version: "1", autoSelect: false}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: trunkline
      # KServe puts the service's name in place of {{.Name}}, and sends that name in requests.
      args:
        - serve
        - /mnt/models
        - --model-name={{.Name}}
        - --http-port=8080
        - --grpc-port=9000
        - --log-format=json
        - --shutdown-delay-secs=5
        - --exit-timeout-secs=20
        - --grpc-max-connection-age-secs=120
      resources:
        requests: {cpu: "2", memory: 4Gi}
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: cache, mountPath: /var/cache/trunkline}
  volumes:
    - name: cache
      emptyDir: {}
