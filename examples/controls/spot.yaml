apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: preferred
  annotations:
    joiner.dev/min-on-demand: "25%"
    joiner.dev/replace-on-rebalance: "true"
    joiner.dev/avoid-interrupted-for: "6h"
spec:
  weight: 10
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [spot, on-demand]}
        - {key: node.kubernetes.io/instance-type, operator: In, values: [m6i.xlarge]}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: fallback
  annotations:
    joiner.dev/return-to-preferred: "true"
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [spot]}
        - {key: node.kubernetes.io/instance-type, operator: In, values: [m6a.xlarge]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 4
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      containers:
        - {name: main, image: web, resources: {requests: {cpu: 3, memory: 4Gi}}}
