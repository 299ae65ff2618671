apiVersion: v1
kind: Namespace
metadata:
  name: kube-system
  annotations:
    joiner.dev/max-usd-per-hour: "0.70"
    joiner.dev/min-priority: "0"
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: default
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: default}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: node.kubernetes.io/instance-type, operator: In, values: [c6a.xlarge]}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: urgent}
value: 1000
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: spare-time}
value: -10
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: checkout}
spec:
  replicas: 3
  selector: {matchLabels: {app: checkout}}
  template:
    metadata: {labels: {app: checkout}}
    spec:
      priorityClassName: urgent
      containers:
        - {name: main, image: checkout, resources: {requests: {cpu: 3, memory: 2Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: reports}
spec:
  replicas: 3
  selector: {matchLabels: {app: reports}}
  template:
    metadata: {labels: {app: reports}}
    spec:
      containers:
        - {name: main, image: reports, resources: {requests: {cpu: 3, memory: 2Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: crawler}
spec:
  replicas: 2
  selector: {matchLabels: {app: crawler}}
  template:
    metadata: {labels: {app: crawler}}
    spec:
      priorityClassName: spare-time
      containers:
        - {name: main, image: crawler, resources: {requests: {cpu: 3, memory: 2Gi}}}
