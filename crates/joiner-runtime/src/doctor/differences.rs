//! Lists the workloads that Joiner treats otherwise than Karpenter does, so that a switch holds no surprise.
//! `docs/compatibility.md` describes each difference.

use std::collections::{BTreeMap, BTreeSet};

use joiner_api::keys;
use joiner_model::{Kind, NODE_NAME, Object, Pod, SupportingObjects, VolumeSource};

use super::{Check, Verdict};
use crate::decoding::SharedDecoder;
use crate::{Api, ApiError};

struct Difference {
    touches: fn(&Pod, &SupportingObjects) -> bool,
    /// The end of a sentence that begins with the workload.
    what: &'static str,
    fix: &'static str,
}

const NOTHING_NEEDED: &str = "nothing, if that suits you";

const DIFFERENCES: [Difference; 8] = [
    Difference {
        touches: has_equal_terms,
        what: "has several node affinity terms, of which Joiner takes the cheapest and Karpenter the first",
        fix: "to keep an order, add the first term as a preferred one",
    },
    Difference {
        touches: names_nodes,
        what: "selects nodes by name, for which Karpenter ignores it; Joiner launches a node if a new one would suit",
        fix: NOTHING_NEEDED,
    },
    Difference {
        touches: |pod, objects| objects.storage.local_claim(pod).is_some(),
        what: "has a local volume, so Joiner keeps its node even when that has drifted",
        fix: "to replace the node, move the data and delete the NodeClaim",
    },
    Difference {
        touches: has_bound_ephemeral_volume,
        what: "has an ephemeral volume, which ties it to a zone only under Karpenter",
        fix: "to keep it in one zone, give it a node selector",
    },
    Difference {
        touches: has_preferences,
        what: "has preferences; Joiner may consolidate its node if that costs only those that are unmet there",
        fix: NOTHING_NEEDED,
    },
    Difference {
        touches: |pod, _| pod.protected_until().is_err_and(|value| value != "false"),
        what: "has a do-not-disrupt value that Karpenter ignores, and that keeps its node under Joiner",
        fix: "write \"true\" or a duration, or remove the annotation",
    },
    Difference {
        touches: |pod, _| pod.spec.priority <= WEIGHTLESS_PRIORITY,
        what: "has so low a priority that Karpenter takes its node for empty; Joiner first finds it another place",
        fix: NOTHING_NEEDED,
    },
    Difference {
        touches: is_pinned_by_size,
        what: "has a PodDisruptionBudget that wants all of its pods, so Joiner buys no spare when its node expires",
        fix: "add a replica, or give the NodePool a terminationGracePeriod",
    },
];

/// From this priority down, Karpenter counts a pod's eviction as costing nothing.
const WEIGHTLESS_PRIORITY: i32 = -(1 << 25);

/// Terms that differ in capacity type are tried in order, as by Karpenter.
fn has_equal_terms(pod: &Pod, _: &SupportingObjects) -> bool {
    pod.spec.nodes.terms.len() > pod.spec.nodes.by_capacity_type().len() + 1
}

fn names_nodes(pod: &Pod, _: &SupportingObjects) -> bool {
    pod.spec.nodes.terms.iter().flatten().any(|test| test.key == NODE_NAME || test.key == keys::HOSTNAME)
}

fn has_preferences(pod: &Pod, _: &SupportingObjects) -> bool {
    let spec = &pod.spec;
    !spec.preferred_nodes.is_empty()
        || spec.spreads.iter().any(|spread| !spread.required)
        || spec.affinity.iter().chain(&spec.anti_affinity).any(|term| term.weight.is_some())
}

fn has_bound_ephemeral_volume(pod: &Pod, objects: &SupportingObjects) -> bool {
    let is_ephemeral = |name: &str| pod.ephemeral_volumes.iter().any(|volume| pod.claim_name(volume) == name);
    let mut volumes = objects.storage.used_on(pod, pod.node.as_deref().unwrap_or_default());
    volumes.any(|needs| {
        is_ephemeral(needs.claim.name()) && matches!(needs.source, VolumeSource::Bound(_)) && needs.nodes.is_some()
    })
}

fn is_pinned_by_size(pod: &Pod, objects: &SupportingObjects) -> bool {
    objects.budgets_of(pod).any(|(_, budget)| budget.never_allows() && !budget.wants_all())
}

pub async fn check(api: &Api, check: &mut Check) -> Result<(), ApiError> {
    let decoder = SharedDecoder::default();
    let mut objects = SupportingObjects::default();
    for kind in [Kind::PersistentVolumeClaim, Kind::PersistentVolume, Kind::StorageClass, Kind::PodDisruptionBudget] {
        for (key, object) in decoder.list(api, kind, "").await?.0 {
            objects.insert(key, object);
        }
    }
    let mut touched: BTreeMap<String, BTreeSet<usize>> = BTreeMap::new();
    for (_, object) in decoder.list(api, Kind::Pod, "").await?.0 {
        let Object::Pod(pod) = object else { continue };
        if !pod.is_reschedulable() {
            continue;
        }
        let (kind, name) = pod.workload().unwrap_or(("pod", pod.key.name()));
        for index in (0..DIFFERENCES.len()).filter(|index| (DIFFERENCES[*index].touches)(&pod, &objects)) {
            touched.entry(format!("{kind} {}/{name}", pod.spec.namespace)).or_default().insert(index);
        }
    }
    for (workload, indices) in touched {
        for Difference { what, fix, .. } in indices.into_iter().map(|index| &DIFFERENCES[index]) {
            check.add(Verdict::Warning, format!("{workload} {what}"), fix);
        }
    }
    Ok(())
}
