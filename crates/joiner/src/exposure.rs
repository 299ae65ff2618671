//! Tells of the workloads that one node or one zone holds whole, for `plan` and `status`.

use std::collections::BTreeSet;

use joiner_model::{Exposure, Placement, Plan, Replica, Snapshot};

use crate::output::{Line, Tone, counted, some_of};

/// The exposure once the plan's pods are where it puts them. The scheduler will place the pods of the `removed` nodes,
/// so each of those counts as being somewhere of its own.
pub fn after(snapshot: &Snapshot, plan: &Plan, removed: &BTreeSet<&str>) -> Exposure {
    let names: Vec<String> = (0..plan.nodes.len()).map(|index| format!("(new) {index}")).collect();
    let planned = snapshot.pods.iter().zip(&plan.placements).filter_map(|(pod, placement)| match *placement {
        Placement::Host(host) => Some(Replica::on(pod, &snapshot.hosts[host])),
        Placement::New(node) => Some(Replica { pod, node: &names[node], zone: Some(plan.nodes[node].zone(snapshot)) }),
        Placement::Refused(_) => None,
    });
    let all = snapshot.hosts.iter().flat_map(Replica::all_on).chain(planned);
    Exposure::of(all.map(|each| {
        if removed.contains(each.node) { Replica { node: each.pod.key.name(), zone: None, ..each } } else { each }
    }))
}

/// Returns no line if every workload is spread.
pub fn lines(exposure: &Exposure) -> Vec<Line> {
    let mut only_in_one_zone = exposure.in_one_zone.clone();
    only_in_one_zone.retain(|name| !exposure.on_one_node.contains(name));
    let of_all = counted(exposure.workloads, "workload");
    let line = |place: &str, names: &[String]| {
        let text = format!("All replicas {place}: {} of {of_all} with several ({}).", names.len(), some_of(names));
        (!names.is_empty()).then(|| Line::new(Tone::Pending, text))
    };
    [line("on one node", &exposure.on_one_node), line("in one zone", &only_in_one_zone)].into_iter().flatten().collect()
}
