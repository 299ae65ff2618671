//! The NodeOverlay resource, which changes the price or the capacity of the offerings that it selects.
//!
//! Doc comments on its types become descriptions in the CRD that `crd` generates.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::admission::Problem;
use crate::schema::{self, rules};
use crate::{Conditions, Meta, Operator, Quantities, Requirement, keys};

const CORE_RESOURCES: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pods"];
const ONE_PRICE: &str = "set price or priceAdjustment, not both";
const NOT_CORE: &str = "cpu, memory, ephemeral-storage and pods cannot be overlaid";

/// Corrects the price or adds to the capacity of the instance types that it selects.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeOverlay {
    #[schemars(skip)]
    pub metadata: Meta,
    pub spec: OverlaySpec,
    #[serde(default)]
    pub status: OverlayStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[("!(has(self.price) && has(self.priceAdjustment))", ONE_PRICE)])))]
pub struct OverlaySpec {
    /// Tests of a pool's name and labels, an instance type and an offering.
    #[schemars(length(max = 100))]
    #[schemars(extend("x-kubernetes-list-type" = "atomic", "x-kubernetes-validations" = schema::overlay_rules()))]
    pub requirements: Vec<Requirement>,
    /// Dollars an hour, in place of the offering's own price.
    #[schemars(regex(pattern = schema::PRICE))]
    pub price: Option<String>,
    /// An amount or a percentage, with its sign.
    #[schemars(regex(pattern = schema::PRICE_ADJUSTMENT))]
    pub price_adjustment: Option<String>,
    /// Extended resources that the nodes will have.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-validations" = rules(&[
        ("self.all(name, !(name in ['cpu', 'memory', 'ephemeral-storage', 'pods']))", NOT_CORE),
    ])))]
    pub capacity: Quantities,
    /// Where overlays meet, the heaviest applies.
    #[schemars(range(min = 1, max = 10_000))]
    pub weight: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OverlayStatus {
    pub conditions: Conditions,
}

/// A price becomes `price * factor + addend`, and at least 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PriceChange {
    factor: f64,
    addend: f64,
}

impl PriceChange {
    pub fn apply(self, price: f64) -> f64 {
        (price * self.factor + self.addend).max(0.0)
    }
}

impl OverlaySpec {
    /// `None` if it sets no price, or one that cannot be read.
    pub fn price_change(&self) -> Option<PriceChange> {
        let number = |text: &str| text.parse::<f64>().ok().filter(|number| number.abs() < 1e9);
        if let Some(price) = &self.price {
            return Some(PriceChange { factor: 0.0, addend: number(price)? });
        }
        let adjustment = self.price_adjustment.as_deref()?;
        Some(match adjustment.strip_suffix('%') {
            Some(percent) => PriceChange { factor: 1.0 + number(percent)? / 100.0, addend: 0.0 },
            None => PriceChange { factor: 1.0, addend: number(adjustment)? },
        })
    }

    /// Everything that makes it invalid, beyond the types and patterns of its schema.
    pub fn problems(&self) -> Vec<Problem> {
        let of_test = |(index, test): (usize, &Requirement)| {
            let path = format!("spec.requirements[{index}]");
            if test.operator == Operator::NotIn && test.values.is_empty() {
                return Some(Problem::new(path + ".values", schema::EMPTY_NOT_IN));
            }
            // Unlike a pool, an overlay may name a pool.
            let key = if test.key == keys::POOL { "pool".into() } else { test.key.clone() };
            Requirement { key, ..test.clone() }.problem(&path)
        };
        let mut found: Vec<Problem> = self.requirements.iter().enumerate().filter_map(of_test).collect();
        match (&self.price, &self.price_adjustment, self.price_change()) {
            (Some(_), Some(_), _) => found.push(Problem::new("spec.priceAdjustment", ONE_PRICE)),
            (Some(_), _, None) => found.push(Problem::new("spec.price", "write dollars an hour, such as \"0.25\"")),
            (_, Some(_), None) => {
                found.push(Problem::new("spec.priceAdjustment", "write it like \"-10%\" or \"+0.5\""))
            }
            _ => {}
        }
        let core = self.capacity.keys().filter(|name| CORE_RESOURCES.contains(&name.as_str()));
        found.extend(core.map(|name| Problem::new(format!("spec.capacity.{name}"), format!("{NOT_CORE}; remove it"))));
        found
    }
}
