//! Compares the installed CRDs with Joiner's own. It reads the API server's OpenAPI documents, which every account may.
//! `leader` logs what is found here, and `doctor` reports it.

use joiner_api::ProviderInfo;
use joiner_model::Kind;
use serde_json::Value;

use crate::{Api, ApiError};

/// Karpenter 1.14's CRDs lack these fields. Users cannot set them there, which is all that is lost.
const FIELDS_OF_1_15: [&str; 2] = ["spec.enclaveOptions", "spec.kubelet."];

fn missing_fields(own: &Value, installed: &Value, path: &str, found: &mut Vec<String>) {
    if installed["x-kubernetes-preserve-unknown-fields"] == true {
        return;
    }
    if own["items"].is_object() {
        return missing_fields(&own["items"], &installed["items"], path, found);
    }
    for (name, schema) in own["properties"].as_object().into_iter().flatten() {
        let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
        match installed["properties"].get(name) {
            Some(counterpart) => missing_fields(schema, counterpart, &path, found),
            None => found.push(path),
        }
    }
}

/// Returns `None` if the kind's CRD is not installed at Joiner's version of it.
pub async fn installed_schema(api: &Api, kind: Kind) -> Result<Option<Value>, ApiError> {
    let mut document = match api.json("GET", &format!("/openapi/v3/apis/{}", kind.api_version()), None).await {
        Err(ApiError { code: Some(404), .. }) => return Ok(None),
        other => other?,
    };
    let version = kind.api_version().rsplit('/').next().unwrap_or_default();
    let suffix = format!(".{version}.{kind}");
    let schemas = document.pointer_mut("/components/schemas").and_then(Value::as_object_mut);
    Ok(schemas.into_iter().flatten().find(|(key, _)| key.ends_with(&suffix)).map(|(_, schema)| schema.take()))
}

/// Says of each CRD that these features need and that is missing or stale what is wrong with it.
pub async fn crd_problems(
    api: &Api,
    features: joiner_model::Features,
    provider: &'static ProviderInfo,
) -> Result<Vec<String>, ApiError> {
    let mut problems = Vec::new();
    for crd in (provider.crds)() {
        let text = |pointer: &str| crd.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let Some(kind) = features.kinds(provider).find(|kind| kind.to_string() == text("/spec/names/kind")) else {
            continue;
        };
        let name = text("/metadata/name");
        let Some(installed) = installed_schema(api, kind).await? else {
            problems.push(format!("the CRD {name} is not installed at version {}", text("/spec/versions/0/name")));
            continue;
        };
        let mut missing = Vec::new();
        missing_fields(&crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"], &installed, "", &mut missing);
        missing.retain(|path| !FIELDS_OF_1_15.iter().any(|newer| path.starts_with(newer)));
        if !missing.is_empty() {
            problems.push(format!("the CRD {name} is stale: it lacks {}", missing.join(", ")));
        }
    }
    Ok(problems)
}
