apiVersion: v2
name: joiner
description: A Kubernetes node autoscaler for AWS that reads Karpenter's objects. Its CRDs are in the chart joiner-crd.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
