//! Patterns and CEL rules that several schemas share.

use serde_json::{Value, json};

use crate::keys;

pub const QUANTITY: &str =
    r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?";
pub const LABEL_KEY: &str =
    r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$";
pub const LABEL_VALUE: &str = r"^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$";
pub const DURATION: &str = r"^([0-9]+[smh])+$";
pub const DURATION_OR_NEVER: &str = r"^(([0-9]+[smh])+|Never)$";
pub const GO_DURATION: &str = r"^(0|([0-9]*\.?[0-9]+(ns|us|µs|ms|s|m|h))+)$";
pub const BUDGET_NODES: &str = r"^([0-9]+|(100|[0-9]{1,2})%)$";
pub const BUDGET_DURATION: &str = r"^([0-9]+[hm]|[0-9]+h[0-9]+m)(0s)?$";
pub const PRICE: &str = r"^[0-9]+(\.[0-9]+)?$";
pub const PRICE_ADJUSTMENT: &str = r"^([+-][0-9]*\.?[0-9]+|\+[0-9]*\.?[0-9]+%|-([0-9]{1,2}(\.[0-9]+)?|100)%)$";
pub const EMPTY_NOT_IN: &str = "operator NotIn needs at least one value";
pub const SCHEDULE: &str = r"^@(annually|yearly|monthly|weekly|daily|midnight|hourly)|.+(\s.+){4}$";

/// An `x-kubernetes-validations` list, from pairs of a CEL rule and what to say when it fails.
pub fn rules(pairs: &[(&str, &str)]) -> Value {
    pairs.iter().map(|(rule, message)| json!({"rule": rule, "message": message})).collect()
}

pub fn not_empty() -> Value {
    rules(&[("size(self) > 0", "must not be empty")])
}

/// Rules that keep users out of reserved label keys. `template` is a CEL expression in which `{}` stands for a test
/// of the variable `key`.
pub fn reserved_keys(template: &str, key: &str, allow_pool: bool) -> Value {
    let outside = |domain: &str, known: Vec<String>| {
        format!("{key} in {} || !{key}.find('^[^/]+').endsWith('{domain}')", json!(known))
    };
    let mut core = vec![keys::CAPACITY_TYPE.to_owned()];
    if allow_pool {
        core.push(keys::POOL.to_owned());
    }
    let aws = keys::AWS_LABELS.iter().map(|name| format!("{}/{name}", keys::CLASS_GROUP)).collect();
    let tests = [
        (format!("{key} != '{}'", keys::HOSTNAME), "kubernetes.io/hostname is set by the node itself"),
        (outside("karpenter.sh", core), "this karpenter.sh label is reserved; use a domain of your own"),
        (outside(keys::CLASS_GROUP, aws), "not a known karpenter.k8s.aws label; use a domain of your own"),
    ];
    tests.iter().map(|(test, message)| json!({"rule": template.replace("{}", test), "message": message})).collect()
}

/// An overlay's requirements have no `minValues`.
pub fn overlay_rules() -> Value {
    let mut all = requirement_rules();
    all[2] = rules(&[("self.all(r, r.operator != 'NotIn' || size(r.values) > 0)", EMPTY_NOT_IN)])[0].take();
    all
}

pub fn requirement_rules() -> Value {
    rules(&[
        ("self.all(r, r.operator != 'In' || size(r.values) > 0)", "operator In needs at least one value"),
        (
            "self.all(r, !(r.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || (size(r.values) == 1 && int(r.values[0]) >= 0))",
            "operators Gt, Lt, Gte and Lte need exactly one whole number, 0 or more",
        ),
        (
            "self.all(r, r.operator != 'In' || !has(r.minValues) || r.minValues <= size(r.values))",
            "minValues cannot exceed the number of values",
        ),
    ])
}
