//! The devices that a node will have once its drivers have started. The provider gives them for each instance type, and
//! the solver asks how many pods' claims they serve.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::{Allocator, DeviceClaim, DeviceProblem, Devices, Slice};
use crate::{Decoder, Key, Kind, NodeRule, Object};

/// No node runs more pods than this, however often its devices can be shared.
const MAX_PODS: usize = 256;

/// One slice for each driver.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeviceTemplates(Vec<Arc<Slice>>);

/// How pods with the same claims fit on the devices of one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeviceFit {
    /// How many such pods the node serves.
    pub pods: usize,
    /// How many of each driver's devices one pod takes up. It is a fraction where pods share a device.
    pub devices_per_pod: BTreeMap<String, f64>,
}

impl DeviceTemplates {
    /// Takes the specs of ResourceSlices, which name no node and no pool.
    pub fn of(specs: Vec<Value>) -> Self {
        let slice =
            |spec: Value| match Decoder::default().decode(Kind::ResourceSlice, json!({"metadata": {}, "spec": spec})) {
                Ok((_, Object::Slice(slice))) => Some(slice),
                _ => None,
            };
        Self(specs.into_iter().filter_map(slice).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many devices the driver publishes.
    pub fn count(&self, driver: &str) -> usize {
        self.0.iter().filter(|slice| slice.driver == driver).map(|slice| slice.devices.len()).sum()
    }

    /// Allocates the claims again and again, as for one pod after another, until the devices run out.
    pub fn fit(&self, claims: &[&DeviceClaim], devices: &Devices) -> Result<DeviceFit, DeviceProblem> {
        let mut allocator = Allocator::with_slices(devices, self.0.iter().map(Arc::as_ref));
        let mut pods = 0;
        let mut used: BTreeMap<String, Vec<String>> = BTreeMap::new();
        while pods < MAX_PODS {
            let allocations = match allocator.allocate_claims(claims, None, &[], &mut |_| true) {
                Err(DeviceProblem::NoneFree) => break,
                allocations => allocations?,
            };
            pods += 1;
            for each in allocations.into_iter().flat_map(|allocation| allocation.devices) {
                let names = used.entry(each.driver).or_default();
                if !names.contains(&each.device) {
                    names.push(each.device);
                }
            }
        }
        let devices_per_pod = used.into_iter().map(|(driver, names)| (driver, names.len() as f64 / pods as f64));
        Ok(DeviceFit { pods, devices_per_pod: devices_per_pod.collect() })
    }
}

impl Devices {
    /// Adds the slice that a driver is expected to publish on a node which is starting.
    pub fn expect(&mut self, node: &str, driver: &str, templates: &DeviceTemplates) {
        for template in templates.0.iter().filter(|slice| slice.driver == driver) {
            // No real pool has a space in its name.
            let pool = format!("expected on {node}");
            let mut slice = Slice { pool, node: Some(node.into()), ..Slice::clone(template) };
            for device in &mut slice.devices {
                device.node = Some(node.into());
                device.node_rule = Some(NodeRule::only(node));
            }
            self.slices.insert(Key::new(&slice.pool, driver), Arc::new(slice));
        }
    }
}
