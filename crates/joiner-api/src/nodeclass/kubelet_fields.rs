//! The names and types of a KubeletConfiguration's fields, as of Kubernetes 1.37. A kubelet does not start if a field has
//! the wrong type.

/// The fields beyond those of [`super::Kubelet`], by type.
pub(super) const OTHER_FIELDS: [(&str, &str); 11] = [
    (
        "boolean",
        "cgroupsPerQOS enableContentionProfiling enableControllerAttachDetach enableDebugFlagsHandler \
         enableDebuggingHandlers enableProfilingHandler enableServer enableSystemLogHandler enableSystemLogQuery \
         failCgroupV1 failSwapOn kernelMemcgNotification localStorageCapacityIsolation makeIPTablesUtilChains \
         mergeDefaultEvictionSettings protectKernelDefaults registerNode rotateCertificates runOnce \
         seccompDefault serializeImagePulls serverTLSBootstrap singleProcessOOMKill",
    ),
    (
        "integer",
        "containerLogMaxFiles containerLogMaxWorkers eventBurst eventRecordQPS healthzPort iptablesDropBit \
         iptablesMasqueradeBit kubeAPIBurst kubeAPIQPS maxOpenFiles maxParallelImagePulls \
         nodeLeaseDurationSeconds nodeStatusMaxImages oomScoreAdj podPidsLimit port readOnlyPort registryBurst \
         registryPullQPS",
    ),
    ("number", "memoryThrottlingFactor"),
    (
        "string",
        "address cgroupDriver cgroupRoot clusterDomain configMapAndSecretChangeDetectionStrategy \
         containerLogMaxSize containerRuntimeEndpoint contentType cpuManagerPolicy hairpinMode healthzBindAddress \
         imagePullCredentialsVerificationPolicy imageServiceEndpoint kubeReservedCgroup kubeletCgroups \
         memoryManagerPolicy memoryReservationPolicy podCIDR podLogsDir providerID reservedSystemCPUs resolvConf \
         showHiddenMetricsForVersion staticPodPath staticPodURL systemCgroups systemReservedCgroup tlsCertFile \
         tlsMinVersion tlsPrivateKeyFile topologyManagerPolicy topologyManagerScope volumePluginDir",
    ),
    (
        "duration",
        "containerLogMonitorInterval cpuCFSQuotaPeriod cpuManagerReconcilePeriod evictionPressureTransitionPeriod \
         fileCheckFrequency httpCheckFrequency imageMaximumGCAge imageMinimumGCAge nodeStatusReportFrequency \
         nodeStatusUpdateFrequency runtimeRequestTimeout shutdownGracePeriod shutdownGracePeriodCriticalPods \
         streamingConnectionIdleTimeout syncFrequency volumeStatsAggPeriod",
    ),
    ("strings", "allowedUnsafeSysctls enforceNodeAllocatable preloadedImagesVerificationAllowlist tlsCipherSuites"),
    ("integers", "tlsCurvePreferences"),
    (
        "string map",
        "cpuManagerPolicyOptions defaultPodSysctls evictionMinimumReclaim qosReserved \
         topologyManagerPolicyOptions",
    ),
    ("boolean map", "featureGates"),
    (
        "object",
        "authentication authorization crashLoopBackOff logging memorySwap staticPodURLHeader tracing \
         userNamespaces",
    ),
    ("objects", "registerWithTaints reservedMemory shutdownGracePeriodByPodPriority"),
];
