//! Finds out which release of Karpenter a cluster has run, so that a switch or an upgrade changes no default, and
//! says which labels of metrics that release lacks.

use joiner_api::{KarpenterVersion, ProviderInfo, crd};
use joiner_model::Kind;

use crate::schemas::installed_schema;
use crate::{Api, ApiError};

const BUDGET_REASONS: &str =
    "/properties/spec/properties/disruption/properties/budgets/items/properties/reasons/items/enum";

/// The node classes tell which controller wrote last. With none, Karpenter's CRDs tell which release was installed. Joiner's
/// own CRDs serve both releases, and so tell nothing.
pub async fn detect(api: &Api, provider: &'static ProviderInfo) -> Result<Option<KarpenterVersion>, ApiError> {
    let classes = match api.items(&Api::path(Kind::NodeClass(provider), None)).await {
        // The watch reports a missing CRD or right.
        Err(ApiError { code: Some(403 | 404), .. }) => Vec::new(),
        other => other?,
    };
    let annotations = classes.iter().map(|class| &class["metadata"]["annotations"]);
    let hash_versions = annotations.filter_map(|each| each[provider.class.hash_version_annotation].as_str());
    if let Some(version) = provider.class.karpenter_version(hash_versions) {
        return Ok(Some(version));
    }
    let schema = installed_schema(api, Kind::NodePool).await.unwrap_or_default();
    let karpenters = schema.filter(|schema| schema["description"] != crd::pool_schema()["description"]);
    let reasons = karpenters.as_ref().and_then(|schema| schema.pointer(BUDGET_REASONS)?.as_array());
    Ok(reasons.map(|reasons| {
        if reasons.contains(&"Unhealthy".into()) { KarpenterVersion::V1_15 } else { KarpenterVersion::V1_14 }
    }))
}

/// Karpenter 1.15 added these labels to metrics that 1.14 has too. A series with one more label is another series.
const ADDED_LABELS: [(&str, &str); 7] = [
    ("karpenter_nodeclaims_disrupted_total", "consolidation_policy"),
    ("karpenter_nodeclaims_disrupted_total", "termination_mode"),
    ("karpenter_nodeclaims_unhealthy_disrupted_total", "termination_mode"),
    ("karpenter_pods_bound_duration_seconds", "dynamic_resources"),
    ("karpenter_pods_provisioning_bound_duration_seconds", "dynamic_resources"),
    ("karpenter_pods_unbound_time_seconds", "dynamic_resources"),
    ("karpenter_pods_provisioning_unbound_time_seconds", "dynamic_resources"),
];

pub fn has_label(version: KarpenterVersion, metric: &str, label: &str) -> bool {
    version >= KarpenterVersion::V1_15 || !ADDED_LABELS.contains(&(metric, label))
}
