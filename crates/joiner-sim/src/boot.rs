//! Reads from each family's user data what a kubelet would, so that `nodes` registers the node that the provider really
//! asked for.

use base64::prelude::{BASE64_STANDARD, Engine};
use joiner_api::nodeclass::{ClassSpec, Family};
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

/// Parses `key=value:Effect`.
fn taint(text: &str) -> Option<Taint> {
    let (pair, effect) = text.rsplit_once(':')?;
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    serde_json::from_value(json!({"key": key, "value": value, "effect": effect})).ok()
}

fn spec(family: Family, kubelet: &Value) -> ClassSpec {
    let mut fields = kubelet.as_object().cloned().unwrap_or_default();
    fields.retain(|_, value| !value.is_null());
    ClassSpec { ami_family: Some(family), kubelet: Some(fields.into()), ..ClassSpec::default() }
}

/// The items of `--name="a=1,b=2"`.
fn pairs(flags: &str, name: &str) -> Labels {
    flag(flags, name).filter_map(|pair| pair.split_once('=')).map(|(key, value)| (key.into(), value.into())).collect()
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
                labels: pairs(kubelet["flags"][0].as_str().unwrap_or_default(), "node-labels"),
                taints: serde_json::from_value(kubelet["config"]["registerWithTaints"].clone()).unwrap_or_default(),
                spec: spec(Family::AL2023, &kubelet["config"]),
            });
        }
        if let Ok(document) = toml::from_str::<Value>(&text) {
            let settings = &document["settings"]["kubernetes"];
            let by_key = settings["node-taints"].as_object().into_iter().flatten();
            let taints =
                by_key.flat_map(|(key, all)| all.as_array().into_iter().flatten().map(move |rest| (key, rest)));
            let kubelet = json!({
                "maxPods": settings["max-pods"],
                "kubeReserved": settings["kube-reserved"],
                "systemReserved": settings["system-reserved"],
            });
            return Some(Self {
                labels: serde_json::from_value(settings["node-labels"].clone()).unwrap_or_default(),
                taints: taints.filter_map(|(key, rest)| taint(&format!("{key}={}", rest.as_str()?))).collect(),
                spec: spec(Family::Bottlerocket, &kubelet),
            });
        }
        let family = if text.starts_with("<powershell>") { Family::Windows2022 } else { Family::AL2 };
        let kubelet = json!({
            "maxPods": flag(&text, "max-pods").find_map(|number| number.parse::<i32>().ok()),
            "kubeReserved": pairs(&text, "kube-reserved"),
            "systemReserved": pairs(&text, "system-reserved"),
        });
        Some(Self {
            labels: pairs(&text, "node-labels"),
            taints: flag(&text, "register-with-taints").filter_map(taint).collect(),
            spec: spec(family, &kubelet),
        })
    }
}
