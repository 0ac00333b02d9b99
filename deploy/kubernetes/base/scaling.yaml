apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: trunkline
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: trunkline}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: trunkline
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: trunkline}
