# Every field of the first version of timelines. Never change this file: every release must read it.
- at: 3m
  scale: {checkout: 20, shop/search: 0}
  editPool: {batch: {spec: {limits: {cpu: 64}}}}
- at: 4m
  apply:
    - {apiVersion: v1, kind: Namespace, metadata: {name: later}}
- at: 5m
  soldOut: ["*/us-east-1a/*", "c6a.*/spot"]
  deny: ["*.metal"]
  allowOnly: ["m6i.*", "c6a.*"]
  spotQuota: 5
- at: 6m
  spotWarnings: 1
  rebalance: 1
  failStatusChecks: 1
  breakNodes: 1
  loseInstance: true
- at: 7m
  shiftAway: [us-east-1a]
  reservations: [{id: cr-1, instanceType: m6i.large, zone: us-east-1b, count: 4}]
- at: 8m
  pause: true
  newImage: true
- at: 9m30s
  crash: 30s
- at: 11m
  deletePool: batch
