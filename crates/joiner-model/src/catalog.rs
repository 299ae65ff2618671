//! The [`Catalog`] of what a node class can launch: instance types, zones and priced offerings.
//!
//! Labels are stored by column, so that a requirement compiles quickly to a bitset of offerings. Each pool of a
//! snapshot has a catalogue, and a plan names offerings by their index in it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use joiner_api::provider::ReservationLabels;
use joiner_api::{Labels, ProviderInfo, Requirement, keys};
use serde::{Deserialize, Serialize};

use crate::{DeviceTemplates, Resources};

pub type OfferingId = usize;

/// A spot type counts as this many percent dearer for each percent of its instances that is taken back in a month.
const RISK_WEIGHT: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CapacityType {
    OnDemand,
    Spot,
    Reserved,
}

impl CapacityType {
    pub const ALL: [CapacityType; 3] = [CapacityType::OnDemand, CapacityType::Spot, CapacityType::Reserved];

    /// The value of `karpenter.sh/capacity-type`.
    pub fn label(self) -> &'static str {
        match self {
            Self::OnDemand => "on-demand",
            Self::Spot => "spot",
            Self::Reserved => "reserved",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct InstanceType {
    pub name: String,
    pub capacity: Resources,
    pub allocatable: Resources,
    /// How many volumes of the provider's own driver pods can attach.
    pub attach_limit: i64,
    /// Whether the type is bare metal or accelerated. Such a type is not chosen for a mere tie in price.
    pub exotic: bool,
    /// Whether the type has GPUs or other accelerators.
    pub is_accelerated: bool,
    /// The share of its spot instances that the cloud takes back in a month, or zero if that is not known.
    pub interruption_rate: f64,
    /// The devices that DRA drivers will publish on a node of this type.
    pub devices: DeviceTemplates,
}

/// A cloud that has no zones gives its catalogue one zone, whose name is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Zone {
    pub name: String,
    pub id: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    pub id: String,
    /// Whether the reservation is a capacity block, which ends at a set time.
    pub is_block: bool,
    pub is_interruptible: bool,
}

impl Reservation {
    fn label(&self, labels: &ReservationLabels, key: &str) -> &str {
        if key == labels.id {
            &self.id
        } else if key == labels.kind {
            if self.is_block { "capacity-block" } else { "default" }
        } else if self.is_interruptible {
            "true"
        } else {
            "false"
        }
    }
}

/// A label whose value is asked for at launch, with any offering.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LaunchOption {
    pub values: Vec<String>,
    /// The value that a node gets if nobody asks, if that is known before the launch.
    pub usual: Option<&'static str>,
    /// The value that costs more than the catalogue's prices say.
    pub surcharged: Option<&'static str>,
}

/// An instance type in one zone and capacity type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Offering {
    /// An index into the catalogue's types.
    pub instance_type: usize,
    /// An index into the catalogue's zones.
    pub zone: usize,
    pub capacity_type: CapacityType,
    /// An index into the catalogue's reservations.
    pub reservation: Option<u16>,
    /// The price is in dollars an hour.
    pub price: f64,
}

/// An offering by name, which keeps its meaning when the catalogue changes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OfferingKey {
    pub instance_type: String,
    pub zone: String,
    pub capacity_type: CapacityType,
    /// The ID of the capacity reservation, if the offering is reserved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reservation: Option<String>,
}

impl OfferingKey {
    pub fn from_labels(labels: &Labels, provider: &ProviderInfo) -> Option<OfferingKey> {
        let capacity_type = labels.get(keys::CAPACITY_TYPE)?;
        Some(OfferingKey {
            instance_type: labels.get(keys::INSTANCE_TYPE)?.clone(),
            zone: if provider.has_zones { labels.get(keys::ZONE)?.clone() } else { String::new() },
            capacity_type: CapacityType::ALL.into_iter().find(|known| known.label() == capacity_type)?,
            reservation: provider
                .labels
                .reservation_id()
                .and_then(|key| labels.get(key))
                .filter(|_| capacity_type == CapacityType::Reserved.label())
                .cloned(),
        })
    }
}

impl fmt::Display for OfferingKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.capacity_type.label(), self.instance_type)?;
        if self.zone.is_empty() { Ok(()) } else { write!(f, " in {}", self.zone) }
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
    pub provider: &'static ProviderInfo,
    pub types: Vec<InstanceType>,
    pub zones: Vec<Zone>,
    /// The offerings are sorted by instance type.
    pub offerings: Vec<Offering>,
    pub reservations: Vec<Reservation>,
    /// The options are listed by the keys of their labels.
    pub options: BTreeMap<&'static str, LaunchOption>,
    /// The fixed cost of a node that every price includes.
    pub node_cost: f64,
    /// For each instance type, the ID of its first offering.
    first_offerings: Vec<OfferingId>,
    // Copies with other prices or capacities share these two.
    columns: Arc<BTreeMap<String, Column>>,
    type_indices: Arc<BTreeMap<String, usize>>,
}

impl Catalog {
    pub fn new(provider: &'static ProviderInfo, zones: Vec<Zone>) -> Self {
        Self { provider, zones, ..Self::default() }
    }

    /// Adds an instance type with its labels and offerings. Each offer is a zone's index, a capacity type and a price.
    pub fn push(
        &mut self,
        instance_type: InstanceType,
        labels: Labels,
        offers: impl IntoIterator<Item = (usize, CapacityType, f64)>,
    ) {
        let index = self.types.len();
        Arc::make_mut(&mut self.type_indices).insert(instance_type.name.clone(), index);
        self.types.push(instance_type);
        self.first_offerings.push(self.offerings.len());
        let offering = |(zone, capacity_type, price)| Offering {
            instance_type: index,
            zone,
            capacity_type,
            reservation: None,
            price,
        };
        self.offerings.extend(offers.into_iter().map(offering));
        for (key, value) in labels {
            let column = Arc::make_mut(&mut self.columns).entry(key).or_default();
            let known = column.values.iter().position(|known| *known == value);
            column.cells.resize(index, None);
            column.cells.push(u16::try_from(known.unwrap_or(column.values.len())).ok());
            if known.is_none() {
                column.values.push(value);
            }
        }
    }

    /// Adds an offering to the type that was pushed last.
    pub fn push_reserved(&mut self, reservation: Reservation, zone: usize, price: f64) {
        let Some(instance_type) = self.types.len().checked_sub(1) else { return };
        let Ok(index) = self.reservations.len().try_into() else { return };
        self.reservations.push(reservation);
        self.offerings.push(Offering {
            instance_type,
            zone,
            capacity_type: CapacityType::Reserved,
            reservation: Some(index),
            price,
        });
    }

    pub fn reservation(&self, offering: OfferingId) -> Option<&Reservation> {
        Some(&self.reservations[usize::from(self.offerings[offering].reservation?)])
    }

    pub fn named(&self, instance_type: &str) -> Option<&InstanceType> {
        Some(&self.types[*self.type_indices.get(instance_type)?])
    }

    pub fn instance_type(&self, offering: OfferingId) -> &InstanceType {
        &self.types[self.offerings[offering].instance_type]
    }

    /// The most volumes that each CSI driver can attach to a node of this offering. Other drivers have no limit.
    pub fn attach_limits(&self, offering: OfferingId) -> Vec<(String, i64)> {
        let limit = self.instance_type(offering).attach_limit;
        self.provider.volume_driver.map(|driver| (driver.to_owned(), limit)).into_iter().collect()
    }

    pub fn is_spot(&self, offering: OfferingId) -> bool {
        self.offerings[offering].capacity_type == CapacityType::Spot
    }

    pub fn zone_name(&self, offering: OfferingId) -> &str {
        &self.zones[self.offerings[offering].zone].name
    }

    /// The factor on an offering's price by which choices weigh the risk of an interruption.
    pub fn risk_factor(&self, offering: OfferingId) -> f64 {
        if self.is_spot(offering) { 1.0 + RISK_WEIGHT * self.instance_type(offering).interruption_rate } else { 1.0 }
    }

    pub fn weighed_price(&self, offering: OfferingId) -> f64 {
        self.offerings[offering].price * self.risk_factor(offering)
    }

    /// What a node of this offering takes of a limit.
    pub fn charge(&self, offering: OfferingId, limit: &str) -> i64 {
        let Offering { price, capacity_type, .. } = self.offerings[offering];
        crate::limits::charge(limit, &self.instance_type(offering).capacity, price, capacity_type == CapacityType::Spot)
    }

    pub fn offering_key(&self, offering: OfferingId) -> OfferingKey {
        let Offering { zone, capacity_type, .. } = self.offerings[offering];
        OfferingKey {
            instance_type: self.instance_type(offering).name.clone(),
            zone: self.zones[zone].name.clone(),
            capacity_type,
            reservation: self.reservation(offering).map(|reservation| reservation.id.clone()),
        }
    }

    pub fn find(&self, key: &OfferingKey) -> Option<OfferingId> {
        self.offerings_of(*self.type_indices.get(&key.instance_type)?).find(|id| {
            self.reservation(*id).map(|reservation| &reservation.id) == key.reservation.as_ref()
                && self.offerings[*id].capacity_type == key.capacity_type
                && self.zones[self.offerings[*id].zone].name == key.zone
        })
    }

    pub fn offerings_of(&self, instance_type: usize) -> std::ops::Range<OfferingId> {
        let first_of = |index: usize| self.first_offerings.get(index).copied().unwrap_or(self.offerings.len());
        first_of(instance_type)..first_of(instance_type + 1)
    }

    /// Whether offerings decide this label.
    pub fn defines(&self, key: &str) -> bool {
        [keys::ZONE, keys::CAPACITY_TYPE].contains(&key)
            || self.provider.labels.zone_id == Some(key)
            || self.columns.contains_key(key)
            || !self.reservations.is_empty() && self.provider.labels.is_of_reservations(key)
    }

    /// The value of an option that nobody asks for, if that is known before the launch.
    pub fn usual(&self, key: &str) -> Option<&str> {
        self.options.get(key)?.usual
    }

    pub fn label(&self, id: OfferingId, key: &str) -> Option<&str> {
        let offering = &self.offerings[id];
        let labels = &self.provider.labels;
        match key {
            keys::ZONE => Some(self.zones[offering.zone].name.as_str()).filter(|name| !name.is_empty()),
            keys::CAPACITY_TYPE => Some(offering.capacity_type.label()),
            _ if labels.zone_id == Some(key) => Some(&self.zones[offering.zone].id),
            _ if labels.is_of_reservations(key) => Some(self.reservation(id)?.label(labels.reservation.as_ref()?, key)),
            _ => {
                let column = self.columns.get(key)?;
                Some(&column.values[usize::from((*column.cells.get(offering.instance_type)?)?)])
            }
        }
    }

    pub fn labels(&self, offering: OfferingId) -> Labels {
        let all = self.columns.keys().map(String::as_str).chain([keys::ZONE, keys::CAPACITY_TYPE]);
        let own = self.provider.labels.of_reservations().chain(self.provider.labels.zone_id);
        let all = all.chain(own.map(|key| -> &str { key })).chain(self.options.keys().copied());
        all.filter_map(|key| Some((key.to_owned(), self.label(offering, key).or(self.usual(key))?.to_owned())))
            .collect()
    }

    pub fn all(&self) -> FixedBitSet {
        let mut all = FixedBitSet::with_capacity(self.offerings.len());
        all.insert_range(..);
        all
    }

    /// The offerings that pass a test.
    pub fn passing(&self, test: &Requirement) -> FixedBitSet {
        self.passing_all(vec![test])
    }

    /// The offerings that pass the tests on labels that offerings decide. Other tests are ignored.
    pub fn meeting<'a>(&self, tests: impl IntoIterator<Item = &'a Requirement>) -> FixedBitSet {
        self.passing_all(tests.into_iter().filter(|test| self.decides(&test.key)).collect())
    }

    fn passing_all(&self, mut tests: Vec<&Requirement>) -> FixedBitSet {
        if tests.is_empty() {
            return self.all();
        }
        let mut types: Vec<usize> = (0..self.types.len()).collect();
        for test in tests.extract_if(.., |test| self.columns.contains_key(&test.key)) {
            self.narrow_types(&mut types, test);
        }
        // Any other label is the same for all types in one zone and capacity type, reservations aside.
        let mut verdicts = vec![[None; CapacityType::ALL.len()]; self.zones.len()];
        let mut found = FixedBitSet::with_capacity(self.offerings.len());
        for id in types.into_iter().flat_map(|instance_type| self.offerings_of(instance_type)) {
            let offering = &self.offerings[id];
            let admits = || tests.iter().all(|test| test.admits(self.label(id, &test.key)));
            let verdict = &mut verdicts[offering.zone][offering.capacity_type as usize];
            found.set(id, if offering.reservation.is_some() { admits() } else { *verdict.get_or_insert_with(admits) });
        }
        found
    }

    fn narrow_types(&self, types: &mut Vec<usize>, test: &Requirement) {
        if test.key == keys::INSTANCE_TYPE && test.operator == joiner_api::Operator::In {
            let listed: FixedBitSet =
                test.values.iter().filter_map(|name| self.type_indices.get(name).copied()).collect();
            types.retain(|index| listed.contains(*index));
            return;
        }
        let column = &self.columns[&test.key];
        let mut verdicts = vec![None; column.values.len()];
        let when_missing = test.admits(None);
        types.retain(|index| {
            let verdict = |cell: usize| *verdicts[cell].get_or_insert_with(|| test.admits(Some(&column.values[cell])));
            column.cells.get(*index).copied().flatten().map(usize::from).map_or(when_missing, verdict)
        });
    }

    /// Whether a label comes from the offering, if at all, and never from the NodePool.
    pub fn decides(&self, key: &str) -> bool {
        self.defines(key)
            || (self.provider.labels.is_well_known)(key)
                && key != keys::POOL
                && key != self.provider.class.label
                && !self.options.contains_key(key)
    }
}
