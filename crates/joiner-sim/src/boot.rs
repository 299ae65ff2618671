//! Reads from each family's user data what a kubelet would, so that `nodes` registers the node that the provider really
//! asked for.

use base64::prelude::{BASE64_STANDARD, Engine};
use joiner_api::nodeclass::{ClassSpec, Family, Kubelet};
use joiner_api::{Labels, Taint};
use serde_json::{Value, json};

#[derive(Default)]
pub struct Boot {
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// The node's class, as far as the user data shows it.
    pub spec: ClassSpec,
}

/// The items of `--name="a,b"`.
fn flag<'a>(text: &'a str, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let value = text.rsplit_once(&format!("--{name}=")).and_then(|(_, rest)| rest.split([' ', '\'']).next());
    value.into_iter().flat_map(|value| value.trim_matches('"').split(','))
}

fn labels(flags: &str) -> Labels {
    flag(flags, "node-labels")
        .filter_map(|pair| pair.split_once('='))
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

/// Parses `key=value:Effect`.
fn taint(text: &str) -> Option<Taint> {
    let (pair, effect) = text.rsplit_once(':')?;
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    serde_json::from_value(json!({"key": key, "value": value, "effect": effect})).ok()
}

fn spec(family: Family, kubelet: Option<Kubelet>) -> ClassSpec {
    ClassSpec { ami_family: Some(family), kubelet, ..ClassSpec::default() }
}

fn limited(max_pods: Option<i32>) -> Option<Kubelet> {
    Some(Kubelet { max_pods, ..Kubelet::default() })
}

impl Boot {
    /// `user_data` is in base64.
    pub fn read(user_data: &str) -> Option<Self> {
        let text = String::from_utf8(BASE64_STANDARD.decode(user_data).ok()?).ok()?;
        if let Some(config) =
            text.lines().rev().find_map(|line| serde_json::from_str(line).ok().filter(Value::is_object))
        {
            let kubelet = &config["spec"]["kubelet"];
            return Some(Self {
                labels: labels(kubelet["flags"][0].as_str().unwrap_or_default()),
                taints: serde_json::from_value(kubelet["config"]["registerWithTaints"].clone()).unwrap_or_default(),
                spec: spec(Family::AL2023, serde_json::from_value(kubelet["config"].clone()).ok()),
            });
        }
        if let Ok(document) = toml::from_str::<Value>(&text) {
            let settings = &document["settings"]["kubernetes"];
            let by_key = settings["node-taints"].as_object().into_iter().flatten();
            let pairs = by_key.flat_map(|(key, all)| all.as_array().into_iter().flatten().map(move |rest| (key, rest)));
            return Some(Self {
                labels: serde_json::from_value(settings["node-labels"].clone()).unwrap_or_default(),
                taints: pairs.filter_map(|(key, rest)| taint(&format!("{key}={}", rest.as_str()?))).collect(),
                spec: spec(Family::Bottlerocket, limited(serde_json::from_value(settings["max-pods"].clone()).ok())),
            });
        }
        let family = if text.starts_with("<powershell>") { Family::Windows2022 } else { Family::AL2 };
        Some(Self {
            labels: labels(&text),
            taints: flag(&text, "register-with-taints").filter_map(taint).collect(),
            spec: spec(family, limited(flag(&text, "max-pods").find_map(|number| number.parse().ok()))),
        })
    }
}
