# Where the kinds of operators keep their replicas and their requests. docs/plan.md describes the format.
kinds:
  - group: monitoring.coreos.com
    kind: Prometheus
    pods:
      - {name: "prometheus-{/metadata.name}", replicas: spec.replicas, times: spec.shards, resources: spec.resources, podSpec: spec}
  - group: monitoring.coreos.com
    kind: PrometheusAgent
    pods:
      - {name: "prom-agent-{/metadata.name}", replicas: spec.replicas, times: spec.shards, resources: spec.resources, podSpec: spec}
  - group: monitoring.coreos.com
    kind: Alertmanager
    pods:
      - {name: "alertmanager-{/metadata.name}", replicas: spec.replicas, resources: spec.resources, podSpec: spec}
  - group: monitoring.coreos.com
    kind: ThanosRuler
    pods:
      - {name: "thanos-ruler-{/metadata.name}", replicas: spec.replicas, resources: spec.resources, podSpec: spec}

  # With KafkaNodePools, a Kafka has no replicas of its own.
  - group: kafka.strimzi.io
    kind: Kafka
    pods:
      - {name: "{/metadata.name}-kafka", within: spec.kafka, replicas: replicas, defaultReplicas: 0, resources: resources, podSpec: template.pod}
      - {name: "{/metadata.name}-zookeeper", within: spec.zookeeper, replicas: replicas, resources: resources, podSpec: template.pod}
      - {name: "{/metadata.name}-entity-operator", within: spec.entityOperator, resources: [topicOperator.resources, userOperator.resources], podSpec: template.pod}
      - {name: "{/metadata.name}-cruise-control", within: spec.cruiseControl, resources: resources, podSpec: template.pod}
      - {name: "{/metadata.name}-kafka-exporter", within: spec.kafkaExporter, resources: resources, podSpec: template.pod}
  - group: kafka.strimzi.io
    kind: KafkaNodePool
    pods:
      - {name: "{metadata.labels.strimzi.io/cluster}-{/metadata.name}", replicas: spec.replicas, resources: spec.resources, podSpec: spec.template.pod}
  - group: kafka.strimzi.io
    kind: KafkaConnect
    pods:
      - {name: "{/metadata.name}-connect", replicas: spec.replicas, defaultReplicas: 3, resources: spec.resources, podSpec: spec.template.pod}
  - group: kafka.strimzi.io
    kind: KafkaMirrorMaker2
    pods:
      - {name: "{/metadata.name}-mirrormaker2", replicas: spec.replicas, defaultReplicas: 3, resources: spec.resources, podSpec: spec.template.pod}

  - group: postgresql.cnpg.io
    kind: Cluster
    pods:
      - {name: "{/metadata.name}", replicas: spec.instances, resources: spec.resources, podSpec: [spec.affinity, spec]}
  - group: postgresql.cnpg.io
    kind: Pooler
    pods:
      - {name: "{/metadata.name}", replicas: spec.instances, template: spec.template}

  - group: ray.io
    kind: RayCluster
    pods:
      - {name: "{/metadata.name}-head", template: spec.headGroupSpec.template}
      - {name: "{/metadata.name}-{groupName}", within: spec.workerGroupSpecs, <<: &rayWorkers {replicas: replicas, defaultReplicas: 0, minReplicas: minReplicas, maxReplicas: maxReplicas, times: numOfHosts, template: template}}
  - group: ray.io
    kind: RayJob
    pods:
      - {name: "{/metadata.name}-head", within: spec.rayClusterSpec, template: headGroupSpec.template}
      - {name: "{/metadata.name}-{groupName}", within: spec.rayClusterSpec.workerGroupSpecs, <<: *rayWorkers}
  - group: ray.io
    kind: RayService
    pods:
      - {name: "{/metadata.name}-head", within: spec.rayClusterConfig, template: headGroupSpec.template}
      - {name: "{/metadata.name}-{groupName}", within: spec.rayClusterConfig.workerGroupSpecs, <<: *rayWorkers}

  - group: sparkoperator.k8s.io
    kind: SparkApplication
    pods:
      - {name: "{/metadata.name}-driver", within: spec.driver, <<: &sparkPod {cpu: [coreRequest, cores], jvmMemory: memory, jvmOverhead: memoryOverhead, gpu: gpu, podSpec: [., /spec]}}
      - {name: "{/metadata.name}-exec", within: spec.executor, replicas: instances, minReplicas: /spec.dynamicAllocation.minExecutors, maxReplicas: /spec.dynamicAllocation.maxExecutors, <<: *sparkPod}

  - group: keda.sh
    kind: ScaledJob
    pods:
      - {name: "{/metadata.name}", defaultReplicas: 0, minReplicas: spec.minReplicaCount, maxReplicas: spec.maxReplicaCount, defaultMaxReplicas: 100, times: spec.jobTargetRef.parallelism, template: spec.jobTargetRef.template}
  - group: elasticsearch.k8s.elastic.co
    kind: Elasticsearch
    pods:
      - {name: "{/metadata.name}-es-{name}", within: spec.nodeSets, replicas: count, template: podTemplate}

# These groups, and these kinds of other groups, run no pods. Any other kind that is not read gets a warning.
runNoPods:
  - acme.cert-manager.io
  - backstage.io
  - bitnami.com
  - cert-manager.io
  - cilium.io
  - cloud.google.com
  - crd.k8s.amazonaws.com
  - eksctl.io
  - elbv2.k8s.aws
  - external-secrets.io
  - kind.x-k8s.io
  - kustomize.config.k8s.io
  - kyverno.io
  - networking.gke.io
  - networking.istio.io
  - secrets-store.csi.x-k8s.io
  - security.istio.io
  - skaffold
  - source.toolkit.fluxcd.io
  - telemetry.istio.io
  - traefik.io
  - vpcresources.k8s.aws
  - argoproj.io/AnalysisTemplate
  - argoproj.io/AppProject
  - kafka.strimzi.io/KafkaConnector
  - kafka.strimzi.io/KafkaTopic
  - kafka.strimzi.io/KafkaUser
  - keda.sh/ClusterTriggerAuthentication
  - keda.sh/TriggerAuthentication
  - monitoring.coreos.com/AlertmanagerConfig
  - monitoring.coreos.com/PodMonitor
  - monitoring.coreos.com/Probe
  - monitoring.coreos.com/PrometheusRule
  - monitoring.coreos.com/ScrapeConfig
  - monitoring.coreos.com/ServiceMonitor
  - postgresql.cnpg.io/Backup
  - postgresql.cnpg.io/ScheduledBackup
