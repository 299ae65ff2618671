//! Represents resources as short vectors, and holds the arithmetic on them that all other modules use.
//!
//! Processors, memory and pod slots always come first. Any other resource gets a dimension only if a pending pod
//! requests it.

use joiner_model::{Catalog, InstanceType, Resources, Unbound};
use smallvec::SmallVec;

use crate::new_devices::{DeviceDimension, NewDevices};

pub type Vector = SmallVec<[i64; 4]>;
pub type Weights = SmallVec<[f64; 4]>;

pub const CPU: usize = 0;
pub const MEMORY: usize = 1;
pub const PODS: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Dimension<'a> {
    Resource(&'a str),
    /// Volumes of one CSI driver.
    Attachments(&'a str),
    /// Free local volumes that suit this claim. A new node brings the `expected` number.
    LocalVolumes {
        claim: Unbound<'a>,
        expected: usize,
    },
    /// Devices that only a new node brings.
    Devices(DeviceDimension),
}

pub struct Space<'a> {
    pub dimensions: Vec<Dimension<'a>>,
    pub new_devices: NewDevices<'a>,
}

impl<'a> Space<'a> {
    pub fn new(wanted: impl Iterator<Item = Dimension<'a>>, new_devices: NewDevices<'a>) -> Self {
        let mut dimensions = ["cpu", "memory", "pods"].map(Dimension::Resource).to_vec();
        for dimension in wanted {
            if !dimensions.contains(&dimension) {
                dimensions.push(dimension);
            }
        }
        Self { dimensions, new_devices }
    }

    pub fn zero(&self) -> Vector {
        Vector::from_elem(0, self.dimensions.len())
    }

    pub fn index_of(&self, dimension: Dimension) -> Option<usize> {
        self.dimensions.iter().position(|known| *known == dimension)
    }

    /// `volumes` gives the amount of each dimension that is no resource.
    pub fn vector(&self, resources: &Resources, volumes: impl Fn(&Dimension<'a>) -> i64) -> Vector {
        let amount = |dimension: &Dimension<'a>| match dimension {
            Dimension::Resource(name) => resources.get(name),
            other => volumes(other),
        };
        self.dimensions.iter().map(amount).collect()
    }

    pub fn allocatable(&self, catalog: &Catalog, instance_type: &InstanceType) -> Vector {
        self.vector(&instance_type.allocatable, |dimension| match *dimension {
            Dimension::Attachments(driver) if catalog.provider.volume_driver == Some(driver) => {
                instance_type.attach_limit
            }
            Dimension::LocalVolumes { expected, .. } => expected as i64,
            Dimension::Devices(dimension) => self.new_devices.room(dimension, instance_type),
            _ => Resources::MAX,
        })
    }
}

/// Which resources are needed besides processors, memory and a place for the pod.
pub fn extended_mask(need: &[i64]) -> u64 {
    need.iter().skip(PODS + 1).fold(0, |mask: u64, amount| mask.rotate_left(1) | u64::from(*amount > 0))
}

pub fn fits(need: &[i64], room: &[i64]) -> bool {
    need.iter().zip(room).all(|(need, room)| need <= room)
}

/// Whether `need` fits in what `used` leaves of `room`.
pub fn fits_beside(need: &[i64], used: &[i64], room: &[i64]) -> bool {
    need.iter().zip(used).zip(room).all(|((need, used), room)| need + used <= *room)
}

/// How many times `need` fits in what `used` leaves of `room`.
pub fn times_beside(need: &[i64], used: &[i64], room: &[i64]) -> usize {
    if !fits_beside(need, used, room) {
        return 0;
    }
    let each = need.iter().zip(used).zip(room).filter(|((need, _), _)| **need > 0);
    each.map(|((need, used), room)| ((room - used) / need) as usize).min().unwrap_or(usize::MAX)
}

pub fn add(total: &mut [i64], amount: &[i64], times: i64) {
    for (total, amount) in total.iter_mut().zip(amount) {
        *total = total.saturating_add(amount.saturating_mul(times));
    }
}

pub fn dot(weights: &[f64], amounts: &[i64]) -> f64 {
    weights.iter().zip(amounts).map(|(weight, amount)| weight * *amount as f64).sum()
}
