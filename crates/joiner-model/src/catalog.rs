//! What a node class can launch, stored by column so that a requirement compiles to a bitset quickly.

use std::collections::BTreeMap;
use std::fmt;

use fixedbitset::FixedBitSet;
use joiner_api::{Labels, Requirement, keys};
use serde::{Deserialize, Serialize};

use crate::Resources;

pub type OfferingId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Market {
    OnDemand,
    Spot,
}

impl Market {
    pub const ALL: [Market; 2] = [Market::OnDemand, Market::Spot];

    /// The value of `karpenter.sh/capacity-type`.
    pub fn label(self) -> &'static str {
        match self {
            Self::OnDemand => "on-demand",
            Self::Spot => "spot",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct InstanceType {
    pub name: String,
    pub capacity: Resources,
    pub allocatable: Resources,
    /// How many EBS volumes pods can attach.
    pub attach_limit: i64,
    /// Bare metal or accelerated: not to be had for a mere tie in price.
    pub exotic: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Zone {
    pub name: String,
    pub id: String,
}

/// An instance type in one zone and market.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Offering {
    /// An index into the catalogue's types.
    pub instance_type: usize,
    /// An index into the catalogue's zones.
    pub zone: usize,
    pub market: Market,
    /// Dollars an hour.
    pub price: f64,
}

/// An offering by name, which keeps its meaning when the catalogue changes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Machine {
    pub instance_type: String,
    pub zone: String,
    #[serde(rename = "capacityType")]
    pub market: Market,
}

impl Machine {
    pub fn from_labels(labels: &Labels) -> Option<Machine> {
        let market = labels.get(keys::CAPACITY_TYPE)?;
        Some(Machine {
            instance_type: labels.get(keys::INSTANCE_TYPE)?.clone(),
            zone: labels.get(keys::ZONE)?.clone(),
            market: Market::ALL.into_iter().find(|known| known.label() == market)?,
        })
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} in {}", self.market.label(), self.instance_type, self.zone)
    }
}

/// One label over all instance types.
#[derive(Clone, Debug, Default, PartialEq)]
struct Column {
    values: Vec<String>,
    /// For each type, an index into `values`.
    cells: Vec<Option<u16>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    pub types: Vec<InstanceType>,
    pub zones: Vec<Zone>,
    /// In the order of their types.
    pub offerings: Vec<Offering>,
    columns: BTreeMap<String, Column>,
}

impl Catalog {
    pub fn new(zones: Vec<Zone>) -> Self {
        Self { zones, ..Self::default() }
    }

    /// Adds a type with its labels and, as (zone index, market, price), its offerings.
    pub fn push(
        &mut self,
        instance_type: InstanceType,
        labels: Labels,
        offers: impl IntoIterator<Item = (usize, Market, f64)>,
    ) {
        let index = self.types.len();
        self.types.push(instance_type);
        let offerings =
            offers.into_iter().map(|(zone, market, price)| Offering { instance_type: index, zone, market, price });
        self.offerings.extend(offerings);
        for (key, value) in labels {
            let column = self.columns.entry(key).or_default();
            let known = column.values.iter().position(|known| *known == value);
            column.cells.resize(index, None);
            column.cells.push(u16::try_from(known.unwrap_or(column.values.len())).ok());
            column.values.extend(known.is_none().then_some(value));
        }
    }

    pub fn instance_type(&self, offering: OfferingId) -> &InstanceType {
        &self.types[self.offerings[offering].instance_type]
    }

    pub fn machine(&self, offering: OfferingId) -> Machine {
        let Offering { zone, market, .. } = self.offerings[offering];
        Machine {
            instance_type: self.instance_type(offering).name.clone(),
            zone: self.zones[zone].name.clone(),
            market,
        }
    }

    pub fn find(&self, machine: &Machine) -> Option<OfferingId> {
        let index = self.types.iter().position(|each| each.name == machine.instance_type)?;
        self.offerings_of(index).find(|id| {
            self.offerings[*id].market == machine.market && self.zones[self.offerings[*id].zone].name == machine.zone
        })
    }

    pub fn offerings_of(&self, instance_type: usize) -> std::ops::Range<OfferingId> {
        let first_of = |index: usize| self.offerings.partition_point(|each| each.instance_type < index);
        first_of(instance_type)..first_of(instance_type + 1)
    }

    /// Whether offerings decide this label.
    pub fn defines(&self, key: &str) -> bool {
        [keys::ZONE, keys::ZONE_ID, keys::CAPACITY_TYPE].contains(&key) || self.columns.contains_key(key)
    }

    pub fn label(&self, offering: OfferingId, key: &str) -> Option<&str> {
        let offering = &self.offerings[offering];
        match key {
            keys::ZONE => Some(&self.zones[offering.zone].name),
            keys::ZONE_ID => Some(&self.zones[offering.zone].id),
            keys::CAPACITY_TYPE => Some(offering.market.label()),
            _ => {
                let column = self.columns.get(key)?;
                Some(&column.values[usize::from((*column.cells.get(offering.instance_type)?)?)])
            }
        }
    }

    pub fn labels(&self, offering: OfferingId) -> Labels {
        let all = self.columns.keys().map(String::as_str).chain([keys::ZONE, keys::ZONE_ID, keys::CAPACITY_TYPE]);
        all.filter_map(|key| Some((key.to_owned(), self.label(offering, key)?.to_owned()))).collect()
    }

    pub fn all(&self) -> FixedBitSet {
        let mut all = FixedBitSet::with_capacity(self.offerings.len());
        all.insert_range(..);
        all
    }

    /// The offerings that pass a test.
    pub fn passing(&self, test: &Requirement) -> FixedBitSet {
        let mut found = FixedBitSet::with_capacity(self.offerings.len());
        let Some(column) = self.columns.get(&test.key) else {
            found.extend((0..self.offerings.len()).filter(|id| test.admits(self.label(*id, &test.key))));
            return found;
        };
        let verdicts: Vec<bool> = column.values.iter().map(|value| test.admits(Some(value))).collect();
        let when_missing = test.admits(None);
        for (id, offering) in self.offerings.iter().enumerate() {
            let cell = column.cells.get(offering.instance_type).copied().flatten();
            found.set(id, cell.map_or(when_missing, |cell| verdicts[usize::from(cell)]));
        }
        found
    }

    /// The offerings that pass those of the tests that are about labels of the machine.
    pub fn meeting<'a>(&self, tests: impl IntoIterator<Item = &'a Requirement>) -> FixedBitSet {
        let mut found = self.all();
        for test in tests.into_iter().filter(|test| self.decides(&test.key)) {
            found.intersect_with(&self.passing(test));
        }
        found
    }

    /// Whether a label comes from the machine, if at all, and never from its NodePool.
    pub fn decides(&self, key: &str) -> bool {
        self.defines(key) || keys::is_well_known(key) && key != keys::POOL && key != keys::CLASS
    }
}
