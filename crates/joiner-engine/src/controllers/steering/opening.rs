//! Takes each ready node of a launch group through `steps`, until it opens.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_api::{NodeClaim, Time, keys};
use joiner_model::Key;

use super::nominations::{Spreads, nominate_pods};
use super::steps::{Coverage, NodeFacts, NodeStep};
use crate::objects::pods::spreads_widely;
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::Report;
use crate::state::State;
use crate::view::View;

/// A node that is initialized and still held.
struct ReadyNode {
    key: Key,
    claim: Arc<NodeClaim>,
    facts: NodeFacts,
}

pub fn advance_group(index: usize, state: &mut State, out: &mut Outbox) {
    let group = state.in_flight.launch_groups.get(index);
    let is_ready = |key: &Key| state.cluster.claims().get(key).is_some_and(|claim| claim.is_initialized());
    if !group.held().iter().any(is_ready) {
        return;
    }
    let spreads = Spreads::among(group.claims(), state.view());
    let lacks_zone = lacks_zone_of_spread(group.held(), state.view());
    let mut nodes = ready_nodes(index, &spreads, lacks_zone, state);
    let mut tries: Vec<u8> = Vec::new();
    for node in &mut nodes {
        if matches!(node.facts.next(state.now), NodeStep::AwaitOtherNodes { .. }) {
            continue;
        }
        let group = state.in_flight.launch_groups.get_mut(index);
        group.begin_nominating(&node.key, state.now);
        node.facts.nominating_since = group.nominating_since(&node.key);
        if node.facts.coverage != Coverage::None {
            tries.extend(nominate_pods(index, &node.claim, &spreads, state, out));
        }
    }
    let mut opened = 0;
    for ReadyNode { key, facts, .. } in &nodes {
        // A repeat means that the scheduler is going through its queue. Once all nodes are there, it had better do
        // that with them open.
        let awaits_nominations = tries.iter().any(|tries| *tries == 1 || !facts.is_group_ready);
        match (NodeFacts { awaits_nominations, ..*facts }).next(state.now) {
            NodeStep::AwaitOtherNodes { until } | NodeStep::Nominate { until } => out.enqueue_at(until, Task::Steer),
            NodeStep::Open => {
                state.in_flight.launch_groups.get_mut(index).open(key);
                out.enqueue_for_claim(key, state.view());
                opened += 1;
            }
        }
    }
    if opened > 0 {
        let group = state.in_flight.launch_groups.get(index);
        out.emit(
            Report::info("opened nodes")
                .field("ready", opened)
                .field("planned", group.claims().len())
                .field("nominated-pods", group.nominees()),
        );
    }
}

/// Whether a hard spread was planned into a zone that has no node yet. The scheduler does not know of that zone, and
/// would bind the spread's pods in the others.
fn lacks_zone_of_spread(claims: &BTreeSet<Key>, view: View) -> bool {
    let is_for_spread = |key: &&Key| view.assigned_pods(key).any(|pod| spreads_widely(pod));
    let claims = claims.iter().filter(is_for_spread).filter_map(|key| view.cluster.claims().get(key));
    let zones: BTreeSet<&str> = claims.filter_map(|claim| claim.metadata.label(keys::ZONE)).collect();
    zones.iter().any(|zone| view.cluster.nodes().values().all(|node| node.metadata.label(keys::ZONE) != Some(zone)))
}

/// Nodes with the same coverage share the time of the first, so that they open together.
fn ready_nodes(index: usize, spreads: &Spreads, lacks_zone: bool, state: &mut State) -> Vec<ReadyNode> {
    let group = state.in_flight.launch_groups.get_mut(index);
    let can_nominate = state.in_flight.nominations.can_nominate(group.pods());
    let held = group.held().iter().filter_map(|key| state.cluster.claims().get(key));
    let ready: Vec<Arc<NodeClaim>> = held.filter(|claim| claim.is_initialized()).cloned().collect();
    let is_group_ready = ready.len() == group.held().len();
    let mut nodes = Vec::new();
    for claim in ready {
        let key = Key::from(&claim.metadata);
        let coverage = if !can_nominate {
            Coverage::None
        } else if lacks_zone || spreads.claims.contains(&key) {
            Coverage::Partial
        } else {
            Coverage::Full
        };
        let facts = NodeFacts {
            coverage,
            pods: group.pods(),
            ready_since: group.note_ready(&key, state.now),
            is_group_ready,
            nominating_since: group.nominating_since(&key),
            awaits_nominations: false,
        };
        nodes.push(ReadyNode { key, claim, facts });
    }
    for coverage in [Coverage::Full, Coverage::Partial, Coverage::None] {
        let mut waiting: Vec<&mut NodeFacts> = nodes.iter_mut().map(|node| &mut node.facts).collect();
        waiting.retain(|facts| facts.coverage == coverage && facts.nominating_since.is_none());
        let first = waiting.iter().map(|facts| facts.ready_since).min().unwrap_or(Time::NEVER);
        for facts in waiting {
            facts.ready_since = first;
        }
    }
    nodes
}
