apiVersion: v2
name: joiner-crd
description: The CRDs of NodePool, NodeClaim and EC2NodeClass. They stay when the release is uninstalled.
type: application
version: 0.1.0
appVersion: 0.1.0
