//! Owns the annotation `joiner.dev/launch`, which records a request on each of its claims before the request is sent.
//! `controllers::launch` writes it, and garbage collection spares the instances of its token.

use joiner_api::{NodeClaim, Time};
use serde::{Deserialize, Serialize};

use crate::names;

/// The version goes up only with a change that an older release would misread. A field may be added without that.
const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LaunchRecord {
    /// Release 0.1.0 wrote version 1 without saying so.
    #[serde(default = "first_version")]
    version: u32,
    /// The cloud launches nothing more when a request is repeated with this token.
    pub token: String,
    /// Which of the request's instances is this claim's, in the order of their IDs.
    pub ordinal: usize,
    pub count: usize,
    pub at: Time,
    /// The request, in the provider's own form. It is dropped once the claim has its instance.
    #[serde(default, rename = "order", skip_serializing_if = "String::is_empty")]
    pub request: String,
    /// The [`fingerprint`] that each of the request's claims had before it got this record. They go with `request`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<String>,
    /// This claim's own entry in `members` is kept here, so that it outlasts them.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub prior: String,
    /// Why the annotation cannot be read. No other field then means anything, except a token that could be made out.
    #[serde(skip)]
    pub problem: Option<String>,
}

fn first_version() -> u32 {
    1
}

impl LaunchRecord {
    /// Makes the record of a request that is yet to be prepared.
    pub fn new(token: String, members: Vec<String>, at: Time) -> Self {
        Self { version: VERSION, token, count: members.len(), members, at, ..Self::default() }
    }

    /// Returns `None` only if the claim has no annotation, since one that cannot be read may still stand for an
    /// instance.
    pub fn of(claim: &NodeClaim) -> Option<LaunchRecord> {
        let text = claim.metadata.annotation(names::LAUNCH)?;
        Some(Self::parse(text).unwrap_or_else(|problem| {
            // The token keeps garbage collection away from the instance.
            Self { token: token_of(claim).into(), problem: Some(problem), ..Self::default() }
        }))
    }

    fn parse(text: &str) -> Result<LaunchRecord, String> {
        let record: LaunchRecord = serde_json::from_str(text).map_err(|error| error.to_string())?;
        if record.version != VERSION {
            return Err(format!("it has version {}, and this release reads only {VERSION}", record.version));
        }
        if record.ordinal >= record.count {
            return Err("its ordinal is not below its count".into());
        }
        // The token goes into a filter, where a wildcard would match the instances of other launches.
        if record.token.is_empty() || !record.token.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            return Err("its token is malformed".into());
        }
        Ok(record)
    }

    /// Returns the record to write to the member with this ordinal.
    pub fn for_member(&self, ordinal: usize) -> LaunchRecord {
        LaunchRecord { ordinal, prior: self.members.get(ordinal).cloned().unwrap_or_default(), ..self.clone() }
    }

    /// Drops the request and its members, which are large and which only an unlaunched claim needs.
    pub fn into_launched(self) -> LaunchRecord {
        LaunchRecord { request: String::new(), members: Vec::new(), ..self }
    }

    pub fn put_on(&self, claim: &mut NodeClaim) {
        claim.metadata.annotations.insert(names::LAUNCH.into(), serde_json::json!(self).to_string());
    }
}

/// Finds the token of a claim's record without parsing that. It is empty if there is none.
pub fn token_of(claim: &NodeClaim) -> &str {
    let text = claim.metadata.annotation(names::LAUNCH).unwrap_or_default();
    let after_key = text.split_once("\"token\"").map_or("", |(_, rest)| rest);
    after_key.split('"').nth(1).unwrap_or_default()
}

/// Names a claim together with the token that it carries. No claim is given a token twice, so a claim that has left a
/// fingerprint never has it again.
pub fn fingerprint(claim: &NodeClaim) -> String {
    let token = LaunchRecord::of(claim).map(|record| record.token).unwrap_or_default();
    format!("{:016x}", joiner_api::fnv(format!("{}/{token}", claim.metadata.uid).as_bytes()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        let class = json!({"group": "g", "kind": "k", "name": "n"});
        let document = json!({"metadata": {"uid": "u"}, "spec": {"nodeClassRef": class, "requirements": []}});
        let mut claim: NodeClaim = serde_json::from_value(document).unwrap();
        LaunchRecord::new("t".into(), vec![fingerprint(&claim)], Time(0)).for_member(0).put_on(&mut claim);
        assert_eq!(
            claim.metadata.annotations[names::LAUNCH],
            r#"{"at":"1970-01-01T00:00:00Z","count":1,"members":["08325307b4eb15f1"],"ordinal":0,"prior":"08325307b4eb15f1","token":"t","version":1}"#
        );
    }
}
