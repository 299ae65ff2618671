//! Turns claims on the devices of nodes that are yet to be launched into amounts, which the search packs like any others.
//!
//! A *demand* is a set of claims that several pods may have alike. It gets a dimension in which a pod needs one, and a
//! type has room for as many pods as its devices serve. Where several demands draw on one driver, that gets a dimension
//! too, in which each pod needs the largest share of a device that it takes on any type.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{DeviceClaim, DeviceFit, DeviceProblem, Devices, InstanceType, Pool, Resources};
use rustc_hash::FxHashMap;

/// One device, in a driver's dimension. Any number of pods up to 16 divides it evenly.
const WHOLE_DEVICE: i64 = 720_720;

#[derive(Clone, Copy, PartialEq)]
pub enum DeviceDimension {
    /// An index into the demands.
    Demand(usize),
    /// An index into the drivers that several demands draw on.
    Driver(usize),
}

struct Demand<'a> {
    claims: Vec<&'a DeviceClaim>,
    /// How it fits on each type that can serve it. Types are told apart by address, since pools differ in their devices.
    fits: FxHashMap<*const InstanceType, DeviceFit>,
    /// The most devices of each driver that one pod takes up on any of those types.
    devices_per_pod: BTreeMap<String, f64>,
    /// Why no type can serve it, if none can.
    problem: DeviceProblem,
    is_used: bool,
}

#[derive(Default)]
pub struct NewDevices<'a> {
    /// The types that some pool allows, and that have devices.
    types: Vec<&'a InstanceType>,
    demands: Vec<Demand<'a>>,
}

impl<'a> NewDevices<'a> {
    pub fn of(pools: &'a [Pool]) -> Self {
        let mut types: Vec<&InstanceType> = Vec::new();
        for pool in pools {
            for id in pool.catalog.meeting(&pool.requirements).ones() {
                let instance_type = pool.catalog.instance_type(id);
                if !instance_type.devices.is_empty() && !types.iter().any(|known| std::ptr::eq(*known, instance_type)) {
                    types.push(instance_type);
                }
            }
        }
        Self { types, demands: Vec::new() }
    }

    /// Returns the index of the demand for these claims, if some type can serve them all.
    pub fn find(&mut self, claims: &[&'a DeviceClaim], devices: &Devices) -> Result<usize, DeviceProblem> {
        let is_same = |demand: &Demand| {
            demand.claims.len() == claims.len() && demand.claims.iter().zip(claims).all(|(a, b)| a.asks_same_as(b))
        };
        let index = self.demands.iter().position(is_same).unwrap_or_else(|| {
            self.demands.push(self.evaluate(claims, devices));
            self.demands.len() - 1
        });
        let demand = &self.demands[index];
        if demand.fits.is_empty() { Err(demand.problem.clone()) } else { Ok(index) }
    }

    fn evaluate(&self, claims: &[&'a DeviceClaim], devices: &Devices) -> Demand<'a> {
        let mut demand = Demand {
            claims: claims.to_vec(),
            fits: FxHashMap::default(),
            devices_per_pod: BTreeMap::new(),
            problem: DeviceProblem::NoneFree,
            is_used: false,
        };
        for instance_type in &self.types {
            match instance_type.devices.fit(claims, devices) {
                Ok(fit) if fit.devices_per_pod.is_empty() => {}
                Ok(fit) => {
                    for (driver, share) in &fit.devices_per_pod {
                        let most = demand.devices_per_pod.entry(driver.clone()).or_default();
                        *most = most.max(*share);
                    }
                    demand.fits.insert(*instance_type, fit);
                }
                Err(problem) => demand.problem = problem,
            }
        }
        demand
    }

    /// Notes that a pod has this demand.
    pub fn note_use(&mut self, demand: usize) {
        self.demands[demand].is_used = true;
    }

    /// Whether some type that serves the demand has this much room.
    pub fn could_hold(&self, demand: usize, requests: &Resources) -> bool {
        let mut serving =
            self.types.iter().filter(|each| self.demands[demand].fits.contains_key(&std::ptr::from_ref(**each)));
        serving.any(|instance_type| requests.fits_in(&instance_type.allocatable))
    }

    fn contested_drivers(&self) -> Vec<&str> {
        let mut seen = BTreeSet::new();
        let used = self.demands.iter().filter(|demand| demand.is_used).flat_map(|demand| demand.devices_per_pod.keys());
        let repeated: BTreeSet<&str> = used.map(String::as_str).filter(|driver| !seen.insert(*driver)).collect();
        repeated.into_iter().collect()
    }

    /// What one pod of the demand needs.
    pub fn amounts(&self, demand: usize) -> Vec<(DeviceDimension, i64)> {
        let mut amounts = vec![(DeviceDimension::Demand(demand), 1)];
        for (index, driver) in self.contested_drivers().into_iter().enumerate() {
            if let Some(share) = self.demands[demand].devices_per_pod.get(driver) {
                amounts.push((DeviceDimension::Driver(index), (share * WHOLE_DEVICE as f64).round() as i64));
            }
        }
        amounts
    }

    pub fn room(&self, dimension: DeviceDimension, instance_type: &InstanceType) -> i64 {
        match dimension {
            _ if instance_type.devices.is_empty() => 0,
            DeviceDimension::Demand(index) => {
                self.demands[index].fits.get(&std::ptr::from_ref(instance_type)).map_or(0, |fit| fit.pods as i64)
            }
            DeviceDimension::Driver(index) => {
                instance_type.devices.count(self.contested_drivers()[index]) as i64 * WHOLE_DEVICE
            }
        }
    }

    /// The drivers whose devices the demand takes on this type.
    pub fn drivers(&self, demand: usize, instance_type: &InstanceType) -> impl Iterator<Item = &String> {
        let fit = self.demands[demand].fits.get(&std::ptr::from_ref(instance_type));
        fit.into_iter().flat_map(|fit| fit.devices_per_pod.keys())
    }
}
