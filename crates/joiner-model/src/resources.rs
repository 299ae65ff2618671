//! Resource amounts as whole numbers, for the requests of pods and the capacity of nodes.
//!
//! The API's [`Quantities`] are converted once, on decoding, so that later arithmetic is exact and cheap.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::AddAssign;

use joiner_api::{Quantities, Quantity, SharedMap};

/// Amounts by resource name: processors in thousandths, everything else in whole units. A missing resource is 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resources {
    pub cpu: i64,
    pub memory: i64,
    pub pods: i64,
    pub storage: i64,
    extended: SharedMap<i64>,
}

impl Resources {
    /// No amount exceeds this (a pebibyte), so sums over a node's pods cannot overflow.
    pub const MAX: i64 = 1 << 50;

    pub fn get(&self, name: &str) -> i64 {
        match name {
            "cpu" => self.cpu,
            "memory" => self.memory,
            "pods" => self.pods,
            "ephemeral-storage" => self.storage,
            _ => self.extended.get(name).copied().unwrap_or(0),
        }
    }

    pub fn set(&mut self, name: &str, amount: i64) {
        match name {
            "cpu" => self.cpu = amount,
            "memory" => self.memory = amount,
            "pods" => self.pods = amount,
            "ephemeral-storage" => self.storage = amount,
            _ if amount == 0 => {
                self.extended.remove(name);
            }
            _ if self.get(name) == amount => {}
            _ => {
                self.extended.insert(name.into(), amount);
            }
        }
    }

    /// The amounts other than those of processors, memory, pods and storage.
    pub fn extended(&self) -> &BTreeMap<String, i64> {
        &self.extended
    }

    /// The amounts that are not zero.
    pub fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        let core =
            [("cpu", self.cpu), ("memory", self.memory), ("pods", self.pods), ("ephemeral-storage", self.storage)];
        let extended = self.extended.iter().map(|(name, amount)| (name.as_str(), *amount));
        core.into_iter().filter(|(_, amount)| *amount != 0).chain(extended)
    }

    /// Raises each amount to at least the other's.
    pub fn raise_to(&mut self, other: &Resources) {
        for (name, amount) in other.iter() {
            self.set(name, self.get(name).max(amount));
        }
    }

    pub fn fits_in(&self, room: &Resources) -> bool {
        self.iter().all(|(name, amount)| amount <= room.get(name))
    }

    /// CPU and memory as one figure, in millicores. A gibibyte costs about as much as an eighth of a CPU.
    pub fn size(&self) -> f64 {
        self.cpu as f64 + 125.0 * self.memory as f64 / f64::from(1 << 30)
    }

    /// A quantity in the unit that this type uses for the resource.
    pub fn amount(name: &str, quantity: Quantity) -> i64 {
        if name == "cpu" { quantity.milli() } else { quantity.units() }.clamp(0, Self::MAX)
    }

    pub fn quantity(name: &str, amount: i64) -> Quantity {
        if name == "cpu" { Quantity::from_milli(amount) } else { Quantity::from_units(amount) }
    }

    pub fn quantities(&self) -> Quantities {
        self.iter().map(|(name, amount)| (name.to_owned(), Self::quantity(name, amount))).collect()
    }
}

impl From<&Quantities> for Resources {
    fn from(quantities: &Quantities) -> Self {
        let mut resources = Self::default();
        for (name, quantity) in quantities {
            resources.set(name, Self::amount(name, *quantity));
        }
        resources
    }
}

impl AddAssign<&Resources> for Resources {
    fn add_assign(&mut self, other: &Resources) {
        self.cpu = self.cpu.saturating_add(other.cpu);
        self.memory = self.memory.saturating_add(other.memory);
        self.pods = self.pods.saturating_add(other.pods);
        self.storage = self.storage.saturating_add(other.storage);
        for (name, amount) in &other.extended {
            self.set(name, self.get(name).saturating_add(*amount));
        }
    }
}

impl<'a> std::iter::Sum<&'a Resources> for Resources {
    fn sum<I: Iterator<Item = &'a Resources>>(items: I) -> Self {
        let mut total = Self::default();
        for item in items {
            total += item;
        }
        total
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<String> =
            self.iter().map(|(name, amount)| format!("{name}={}", Self::quantity(name, amount))).collect();
        f.write_str(&parts.join(", "))
    }
}
