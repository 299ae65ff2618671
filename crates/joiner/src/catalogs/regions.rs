//! The zones of each region, and the instance types that each zone offers. The facts are AWS's, as the moto project
//! recorded them for one account.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::anyhow;
use joiner_ec2::Region;
use joiner_model::Zone;
use serde::Deserialize;

#[derive(Deserialize)]
struct Offerings {
    zones: Vec<Zone>,
    /// The types, with spaces between them, by the last letters of the zones that offer them.
    types: BTreeMap<String, String>,
}

static REGIONS: LazyLock<BTreeMap<String, Offerings>> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../data/regions.json")).expect("the table is tested"));

pub fn region_of_zone(zone: &str) -> Option<&'static str> {
    REGIONS.iter().find(|(_, each)| each.zones.iter().any(|known| known.name == zone)).map(|(name, _)| name.as_str())
}

/// The built-in types and prices, in the zones of this region that offer them.
pub fn built_in(name: &str) -> anyhow::Result<Region> {
    let offerings = REGIONS.get(name).ok_or_else(|| {
        let known: Vec<&str> = REGIONS.keys().map(String::as_str).collect();
        anyhow!("--region: {name} is not built in; name one of {}, or pass its --catalog", known.join(", "))
    })?;
    let by_type = offerings.types.iter().flat_map(|(letters, types)| types.split(' ').map(move |each| (each, letters)));
    let letters_by_type: BTreeMap<&str, &String> = by_type.collect();
    let mut region = Region { region: name.into(), zones: offerings.zones.clone(), ..Region::built_in() };
    for facts in &mut region.types {
        let letters = letters_by_type.get(facts.name.as_str()).map_or("", |letters| letters.as_str());
        let is_offered = |zone: &Zone| letters.chars().any(|letter| zone.name.ends_with(letter));
        facts.zones = (0..offerings.zones.len()).filter(|index| is_offered(&offerings.zones[*index])).collect();
    }
    region.types.retain(|facts| !facts.zones.is_empty());
    Ok(region)
}
