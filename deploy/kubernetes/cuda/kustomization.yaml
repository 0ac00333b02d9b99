apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: trunkline, newTag: cuda}
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu, value: 1}
  # A busy GPU hardly shows in CPU use. This needs an adapter that offers Prometheus's metrics to the autoscaler.
  - target: {kind: HorizontalPodAutoscaler}
    patch: |
      - op: add
        path: /spec/metrics/-
        value:
          type: Pods
          pods:
            metric: {name: nv_inference_pending_request_count}
            target: {type: AverageValue, averageValue: "8"}
