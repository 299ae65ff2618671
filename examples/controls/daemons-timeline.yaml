- at: 3m
  apply:
    - apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: scanner}
      spec:
        selector: {matchLabels: {app: scanner}}
        template:
          metadata: {labels: {app: scanner}}
          spec:
            containers:
              - {name: main, image: scanner, resources: {requests: {cpu: 500m}}}
