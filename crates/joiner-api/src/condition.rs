//! Status conditions, which the custom resources share, and the rule that derives `Ready` from the others.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::schema::LABEL_KEY;
use crate::{Meta, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Status {
    True,
    False,
    Unknown,
}

impl Status {
    /// As Kubernetes spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::True => "True",
            Self::False => "False",
            Self::Unknown => "Unknown",
        }
    }
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}

/// One observed aspect of the object's state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("required" = ["lastTransitionTime", "message", "reason", "status", "type"]))]
pub struct Condition {
    #[serde(rename = "type")]
    #[schemars(length(max = 316), regex(pattern = LABEL_KEY))]
    pub kind: String,
    pub status: Status,
    /// The cause, as one word for programs.
    #[serde(default)]
    #[schemars(length(min = 1, max = 1024), regex(pattern = "^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"))]
    pub reason: String,
    /// The cause, for people.
    #[serde(default)]
    #[schemars(length(max = 32768))]
    pub message: String,
    /// When `status` last changed.
    #[serde(default)]
    pub last_transition_time: Time,
    /// The generation of the object that this condition describes.
    #[serde(default)]
    #[schemars(range(min = 0))]
    pub observed_generation: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
// Copies of an object share its conditions until one of those changes.
pub struct Conditions(Arc<Vec<Condition>>);

impl Conditions {
    pub fn iter(&self) -> impl Iterator<Item = &Condition> {
        self.0.iter()
    }

    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.kind == kind)
    }

    pub fn status(&self, kind: &str) -> Status {
        self.get(kind).map_or(Status::Unknown, |condition| condition.status)
    }

    pub fn is_true(&self, kind: &str) -> bool {
        self.status(kind) == Status::True
    }

    /// When the condition became true, if it is.
    pub fn true_since(&self, kind: &str) -> Option<Time> {
        self.get(kind).filter(|found| found.status == Status::True).map(|found| found.last_transition_time)
    }

    pub fn set(&mut self, owner: &Meta, now: Time, kind: &str, status: Status, reason: &str, message: &str) {
        let unchanged = self.get(kind).filter(|old| old.status == status);
        let condition = Condition {
            kind: kind.into(),
            status,
            reason: reason.into(),
            message: message.chars().take(4096).collect(),
            // Cut to the second, so that the value survives a round trip through the API server.
            last_transition_time: unchanged.map_or(Time(now.0 - now.0 % 1000), |old| old.last_transition_time),
            observed_generation: owner.generation,
        };
        match self.0.iter().position(|old| old.kind == kind) {
            Some(at) if self.0[at] == condition => {}
            Some(at) => Arc::make_mut(&mut self.0)[at] = condition,
            None => Arc::make_mut(&mut self.0).push(condition),
        }
    }

    pub fn set_true(&mut self, owner: &Meta, now: Time, kind: &str) {
        self.set(owner, now, kind, Status::True, kind, "");
    }

    pub fn remove(&mut self, kind: &str) {
        if self.get(kind).is_some() {
            Arc::make_mut(&mut self.0).retain(|condition| condition.kind != kind);
        }
    }

    /// Derives `Ready` from its dependents, and adds those that are missing as `Unknown`.
    pub fn derive_ready(&mut self, owner: &Meta, now: Time, dependents: &[&str]) {
        for kind in dependents.iter().chain(&["Ready"]) {
            if self.get(kind).is_none() {
                self.set(owner, owner.created(), kind, Status::Unknown, "AwaitingReconciliation", "not checked yet");
            }
        }
        let offenders: Vec<&Condition> = dependents
            .iter()
            .filter_map(|kind| self.get(kind))
            .filter(|each| each.status != Status::True || each.observed_generation != owner.generation)
            .collect();
        let failed =
            offenders.iter().any(|each| each.status == Status::False && each.observed_generation == owner.generation);
        let listed: Vec<String> = offenders.iter().map(|each| format!("{}={}", each.kind, each.status)).collect();
        let (status, reason) = if listed.is_empty() {
            (Status::True, "Ready")
        } else if failed {
            (Status::False, "UnhealthyDependents")
        } else {
            (Status::Unknown, "ReconcilingDependents")
        };
        self.set(owner, now, "Ready", status, reason, &listed.join(", "));
    }

    /// Marks every condition as describing the owner's current generation.
    pub fn observe(&mut self, owner: &Meta) {
        if self.iter().all(|condition| condition.observed_generation == owner.generation) {
            return;
        }
        for condition in Arc::make_mut(&mut self.0) {
            condition.observed_generation = owner.generation;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ready_follows_its_dependents_at_the_current_generation() {
        let mut owner = Meta { generation: 1, creation_timestamp: Some(Time(1000)), ..Meta::default() };
        let mut conditions = Conditions::default();
        let ready = |conditions: &mut Conditions, owner: &Meta, now| {
            conditions.derive_ready(owner, Time(now), &["A", "B"]);
            let ready = conditions.get("Ready").unwrap();
            (ready.status, ready.message.clone(), ready.last_transition_time.0)
        };
        assert_eq!(ready(&mut conditions, &owner, 2000), (Status::Unknown, "A=Unknown, B=Unknown".into(), 1000));
        conditions.set_true(&owner, Time(3000), "A");
        conditions.set(&owner, Time(3000), "B", Status::False, "Broken", "");
        assert_eq!(ready(&mut conditions, &owner, 3000), (Status::False, "B=False".into(), 3000));
        conditions.set_true(&owner, Time(4000), "B");
        assert_eq!(ready(&mut conditions, &owner, 4000), (Status::True, String::new(), 4000));
        owner.generation = 2;
        assert_eq!(ready(&mut conditions, &owner, 5000).0, Status::Unknown);
    }
}
