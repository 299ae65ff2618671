//! Draws how full each node is, by workload, for a `report` page.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::aws::AWS;
use joiner_api::keys;
use joiner_model::{Host, OfferingKey, PlannedNode, Pod, Resources, Snapshot};

use super::escaped;
use crate::output::counted;

/// What stands for the pods that every node has.
const DAEMONS: &str = "DaemonSets";

#[derive(Clone)]
pub struct Tile {
    pub title: String,
    pub caption: String,
    pub is_leaving: bool,
    pub allocatable: Resources,
    /// What each workload has on the node.
    pub loads: BTreeMap<String, Load>,
}

#[derive(Clone, Default)]
pub struct Load {
    pods: usize,
    requests: Resources,
}

fn workload(pod: &Pod) -> String {
    if pod.belongs_to_node() {
        return DAEMONS.into();
    }
    let name = pod.key.name();
    let without_ordinal =
        name.rsplit_once('-').filter(|(_, end)| end.parse::<u64>().is_ok()).map_or(name, |(start, _)| start);
    format!("{}/{}", pod.key.namespace(), pod.workload().map_or(without_ordinal, |(_, name)| name))
}

fn loads<'a>(pods: impl Iterator<Item = &'a Arc<Pod>>) -> BTreeMap<String, Load> {
    let mut loads: BTreeMap<String, Load> = BTreeMap::new();
    for pod in pods {
        let load = loads.entry(workload(pod)).or_default();
        load.pods += 1;
        load.requests += &pod.spec.requests;
    }
    loads
}

impl Tile {
    pub fn of_host(host: &Host) -> Self {
        let pool = host.labels.get(keys::POOL).map_or("no pool", String::as_str);
        Self {
            title: OfferingKey::from_labels(&host.labels, &AWS)
                .map_or(host.name.clone(), |machine| machine.to_string()),
            caption: format!("{pool} · {}", host.name),
            is_leaving: false,
            allocatable: host.allocatable.clone(),
            loads: loads(host.pods.iter()),
        }
    }

    pub fn of_planned(snapshot: &Snapshot, node: &PlannedNode) -> Self {
        let pool = &snapshot.pools[node.pool];
        let mut loads = loads(node.pods.iter().map(|pod| &snapshot.pods[*pod]));
        let mut rest = node.requests.clone();
        let own: Resources = loads.values().map(|load| &load.requests).sum();
        for (name, amount) in own.iter() {
            rest.set(name, node.requests.get(name) - amount);
        }
        if rest.pods > 0 {
            loads.insert(DAEMONS.into(), Load { pods: rest.pods as usize, requests: rest });
        }
        Self {
            title: pool.catalog.offering_key(node.offering).to_string(),
            caption: format!("{} · new, ${:.4} an hour", pool.name, node.price),
            is_leaving: false,
            allocatable: pool.catalog.instance_type(node.offering).allocatable.clone(),
            loads,
        }
    }

    fn bar(&self, label: &str, resource: &str, colours: &BTreeMap<&str, String>) -> String {
        let share =
            |requests: &Resources| 100.0 * requests.get(resource) as f64 / self.allocatable.get(resource).max(1) as f64;
        let part = |(name, Load { pods, requests }): (&String, &Load)| {
            let hint = escaped(&format!("{name}: {}", counted(*pods, "pod")));
            format!(
                "<i style=\"width:{:.1}%;background:{}\" title=\"{hint}\"></i>",
                share(requests),
                colours[name.as_str()]
            )
        };
        let total = self.loads.values().fold(0.0, |sum, load| sum + share(&load.requests));
        format!(
            "<span>{label}</span><div>{}</div><span>{total:.0}%</span>",
            self.loads.iter().map(part).collect::<String>()
        )
    }
}

/// The legend, and then the nodes.
pub fn html(tiles: &[Tile]) -> String {
    const MAX_IN_LEGEND: usize = 24;
    let mut colours: BTreeMap<&str, String> =
        tiles.iter().flat_map(|tile| tile.loads.keys()).map(|name| (name.as_str(), String::new())).collect();
    for (index, (name, colour)) in colours.iter_mut().enumerate() {
        // Steps of the golden angle keep neighbours apart.
        *colour =
            if *name == DAEMONS { "#98a2ad".into() } else { format!("hsl({} 60% 55%)", (70 + index * 137) % 360) };
    }
    let entry = |(name, colour): (&&str, &String)| {
        format!("<span><i style=\"background:{colour}\"></i>{}</span>", escaped(name))
    };
    let legend: String = colours.iter().filter(|_| colours.len() <= MAX_IN_LEGEND).map(entry).collect();
    let figure = |tile: &Tile| {
        let (class, suffix) = if tile.is_leaving { (" class=\"leaving\"", " · to be removed") } else { ("", "") };
        let bars = tile.bar("CPU", "cpu", &colours) + &tile.bar("Memory", "memory", &colours);
        format!(
            "<figure{class}><figcaption><b>{}</b><small>{}{suffix}</small></figcaption>{bars}</figure>\n",
            escaped(&tile.title),
            escaped(&tile.caption)
        )
    };
    format!(
        "<p class=\"legend\">{legend}</p>\n<div class=\"tiles\">\n{}</div>",
        tiles.iter().map(figure).collect::<String>()
    )
}
