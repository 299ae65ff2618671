//! Decodes the API's JSON into the model. Fields that decide nothing are skipped, not stored.
//!
//! [`Decoder`] dispatches by kind. Each submodule has private `Wire*` structs that mirror the JSON, and converts them.

mod default_spreads;
mod devices;
mod others;
mod pod;
mod requests;
mod shared;
mod storage;
mod terms;
mod unreadable;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::unknown::{read_tolerantly, read_with_path};
use joiner_api::{
    CapacityBuffer, Labels, NodeClaim, NodeOverlay, NodePool, ProvisioningRequest, Quantity, Requirement, crd,
};

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

pub use self::default_spreads::DefaultSpreads;
pub(crate) use self::requests::PodResources;
use self::shared::Shared;
pub use self::unreadable::Unreadable;
use crate::{Key, Kind, LimitRange, Object, Owner, Pod, PodMetricsInfo, SchedulingSpec};

/// Decodes objects, and lets them share what they have in common, such as the spec and labels of a workload's pods.
#[derive(Default)]
pub struct Decoder {
    specs: Shared<SchedulingSpec>,
    labels: Shared<Labels>,
    metrics_info: Shared<PodMetricsInfo>,
    /// The names of pods' nodes and owners.
    names: Shared<str>,
    claim_labels: Shared<BTreeMap<String, String>>,
    claim_amounts: Shared<BTreeMap<String, Quantity>>,
    claim_requirements: Shared<Vec<Requirement>>,
}

impl Decoder {
    pub fn decode<'de, D: Deserializer<'de>>(&mut self, kind: Kind, source: D) -> Result<(Key, Object), D::Error> {
        Ok(match kind {
            Kind::Pod => {
                let pod = self.pod(source, [].into_iter())?;
                (pod.key.clone(), Object::Pod(Arc::new(pod)))
            }
            Kind::DaemonSet => {
                let mut set = pod::WireTemplate::deserialize(source)?.into_model(self);
                set.template.owner = Owner::DaemonSet(set.template.key.name().into());
                (set.template.key.clone(), Object::DaemonSet(Arc::new(set)))
            }
            Kind::PodTemplate => {
                let found = pod::WireTemplate::deserialize(source)?.into_model(self);
                (found.template.key.clone(), Object::Template(Arc::new(found)))
            }
            Kind::NodeOverlay => {
                let overlay: NodeOverlay = custom_resource(source, crd::overlay_schema())?;
                ((&overlay.metadata).into(), Object::Overlay(Arc::new(overlay)))
            }
            Kind::CapacityBuffer => {
                let buffer: CapacityBuffer = custom_resource(source, crd::buffer_schema())?;
                ((&buffer.metadata).into(), Object::Buffer(Arc::new(buffer)))
            }
            Kind::ProvisioningRequest => {
                let request = ProvisioningRequest::deserialize(source)?;
                ((&request.metadata).into(), Object::ProvisioningRequest(Arc::new(request)))
            }
            Kind::DeviceClass => devices::class(source)?,
            Kind::ResourceClaim => devices::claim(source)?,
            Kind::ResourceClaimTemplate => devices::claim_template(source)?,
            Kind::ResourceSlice => devices::slice(source)?,
            Kind::NodeClaim => {
                let claim = self.share_parts(custom_resource(source, crd::claim_schema())?);
                ((&claim.metadata).into(), Object::Claim(Arc::new(claim)))
            }
            Kind::NodePool => {
                let pool: NodePool = custom_resource(source, crd::pool_schema())?;
                ((&pool.metadata).into(), Object::Pool(Arc::new(pool)))
            }
            Kind::NodeClass(provider) => {
                let class = (provider.class.read)(&Value::deserialize(source)?).map_err(D::Error::custom)?;
                ((&class.metadata).into(), Object::Class(Arc::new(class)))
            }
            Kind::Node => others::node(source)?,
            Kind::Namespace => others::namespace(source)?,
            Kind::LimitRange => others::limit_range(source)?,
            Kind::PodDisruptionBudget => others::budget(source)?,
            Kind::PersistentVolumeClaim => storage::claim(source)?,
            Kind::PersistentVolume => storage::volume(source)?,
            Kind::StorageClass => storage::class(source)?,
            Kind::CSIDriver => storage::driver(source)?,
            Kind::CSIStorageCapacity => storage::capacity(source)?,
            Kind::CSINode => storage::attach_limits(source)?,
            Kind::VolumeAttachment => storage::attachment(source)?,
        })
    }

    fn share_parts(&mut self, mut claim: NodeClaim) -> NodeClaim {
        claim.metadata.labels.share_through(|entries| self.claim_labels.share(entries));
        claim.spec.requirements = self.claim_requirements.share(claim.spec.requirements);
        for amounts in [&mut claim.status.capacity, &mut claim.status.allocatable] {
            amounts.share_through(|entries| self.claim_amounts.share(entries));
        }
        claim
    }

    /// Decodes a pod that has not passed admission, with the defaults that its namespace's `ranges` would give it.
    pub fn pod<'de, 'a, D: Deserializer<'de>>(
        &mut self,
        source: D,
        ranges: impl Iterator<Item = &'a LimitRange>,
    ) -> Result<Pod, D::Error> {
        Ok(pod::WirePod::deserialize(source)?.into_model(self, ranges))
    }
}

/// Reads an object that may have the fields and values of a newer Karpenter. An error names its field.
fn custom_resource<'de, D: Deserializer<'de>, T: DeserializeOwned>(source: D, schema: &Value) -> Result<T, D::Error> {
    read_tolerantly(Value::deserialize(source)?, schema, read_with_path).map_err(D::Error::custom)
}

/// Reads `null` as the default, because the API server writes some empty lists that way.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(source: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(source)?.unwrap_or_default())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireCondition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    reason: String,
    #[serde(rename = "lastTransitionTime")]
    since: Option<joiner_api::Time>,
}

fn condition<'a>(conditions: &'a [WireCondition], kind: &str) -> Option<&'a WireCondition> {
    conditions.iter().find(|condition| condition.kind == kind)
}
