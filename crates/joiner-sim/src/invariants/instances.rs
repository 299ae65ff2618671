//! Instances are launched exactly once, and only those that are Joiner's and drained are terminated.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::NodeClaim;
use joiner_engine::names;
use joiner_model::{Object, Pod, tolerates};
use serde_json::Value;

use super::{Invariant, Violation};
use crate::store::Change;
use crate::world::World;

/// A launch token, and a place among the instances that it launches.
type Place = (String, u64);

fn place_of(claim: &NodeClaim) -> Option<Place> {
    let record: Value = serde_json::from_str(claim.metadata.annotation(names::LAUNCH)?).ok()?;
    Some((record["token"].as_str()?.into(), record["ordinal"].as_u64()?))
}

#[derive(Default)]
pub struct Instances {
    /// The UIDs of the claims that an instance has been launched for.
    served: BTreeSet<String>,
    /// Claims that the API server lost, or that one of two leaders removed. A request for one of them may still be
    /// under way.
    lost: BTreeMap<Place, Arc<NodeClaim>>,
}

impl Instances {
    pub fn note_lost_claims(&mut self, world: &World) {
        self.lost.extend(world.store.claims().filter_map(|claim| Some((place_of(claim)?, claim.clone()))));
    }

    pub fn note_change(&mut self, world: &World, change: &Change) {
        if let (Some(Object::Claim(claim)), None) = (&change.old, &change.new)
            && world.controllers.len() > 1
        {
            self.lost.extend(place_of(claim).map(|place| (place, claim.clone())));
        }
    }

    /// Records a launch, and returns the claim that it was for.
    pub fn serve(&mut self, world: &World, id: &str, ordinal: usize) -> Result<Arc<NodeClaim>, Violation> {
        let place = (world.aws.account().instances[id].token.clone(), ordinal as u64);
        // Parsing the record of every claim would take long.
        let has_token = |claim: &&Arc<NodeClaim>| {
            claim.metadata.annotation(names::LAUNCH).is_some_and(|text| text.contains(&place.0))
        };
        let stored = world.store.claims().filter(has_token).find(|claim| place_of(claim).as_ref() == Some(&place));
        let Some(claim) = stored.or(self.lost.get(&place)) else {
            return Err(world.violation(Invariant::Doubled, format!("{id} was launched for no claim")));
        };
        if !self.served.insert(claim.metadata.uid.clone()) {
            let detail = format!("{id} is a second instance for {}", claim.metadata.name);
            return Err(world.violation(Invariant::Doubled, detail));
        }
        Ok(claim.clone())
    }
}

pub fn judge_termination(world: &World, id: &str) -> Option<Violation> {
    if world.foreign_instances.contains(id) {
        return Some(world.violation(Invariant::Foreign, format!("{id} is not ours, and was terminated")));
    }
    let host = world.scheduler.hosts.get(world.node_of_instance.get(id)?.name())?;
    let is_undrained = |pod: &&Arc<Pod>| {
        pod.is_reschedulable() && pod.deleted.is_none() && !tolerates(&pod.spec.tolerations, &names::disrupted_taint())
    };
    let pod = host.pods.iter().find(is_undrained)?;
    Some(world.violation(Invariant::Undrained, format!("{id} was terminated under {}", pod.key)))
}
