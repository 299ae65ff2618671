# A timeline for `joiner simulate examples/shop`.
- at: 10m
  scale: {storefront: 150, checkout: 80, search: 14}
- at: 20m
  deny: ["c6a.*", "c5a.*"]
  scale: {checkout: 120}
- at: 30m
  scale: {reports: 30}
- at: 30m2s
  crash: 20s
- at: 45m
  scale: {reports: 0}
- at: 1h
  scale: {storefront: 24, checkout: 12, search: 6}
