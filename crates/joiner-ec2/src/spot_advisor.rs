//! Reads the feed behind AWS's Spot Instance Advisor, which says how often each type is interrupted in each region.

use std::collections::BTreeMap;

use serde::Deserialize;

/// The feed gives one of five bands: under 5% a month, three of 5 points each, and over 20%. These are their middles,
/// and a guess for the last, which has no upper end.
const BAND_RATES: [f64; 5] = [0.025, 0.075, 0.125, 0.175, 0.3];

/// What the feed says of one instance type in one region.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SpotAdvice {
    /// The share of the list price that spot has saved. It is `None` for a type that the feed lacks.
    pub savings: Option<f64>,
    /// The share of the instances that is taken back in a month.
    pub interruption_rate: f64,
}

/// The advice for each of a region's instance types, by name.
pub type RegionAdvice = BTreeMap<String, SpotAdvice>;

#[derive(Deserialize)]
struct Feed {
    spot_advisor: BTreeMap<String, Systems>,
}

#[derive(Deserialize)]
struct Systems {
    #[serde(rename = "Linux", default)]
    linux: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "s")]
    savings_percent: f64,
    #[serde(rename = "r")]
    band: usize,
}

pub fn parse_spot_advisor(text: &str, region: &str) -> Result<RegionAdvice, String> {
    let mut feed: Feed = serde_json::from_str(text)
        .map_err(|error| format!("{error}; use the Spot Instance Advisor's spot-advisor-data.json as AWS serves it"))?;
    let types = feed.spot_advisor.remove(region).map(|systems| systems.linux).filter(|types| !types.is_empty());
    let types = types.ok_or(format!("spot_advisor has no Linux types for {region}; use a feed that covers it"))?;
    let mut advice = RegionAdvice::new();
    for (name, entry) in types {
        let Some(rate) = BAND_RATES.get(entry.band) else {
            return Err(format!("spot_advisor.{region}.Linux.{name}.r is {}; write a band from 0 to 4", entry.band));
        };
        let savings = (0.0..100.0).contains(&entry.savings_percent).then_some(entry.savings_percent / 100.0);
        advice.insert(name, SpotAdvice { savings, interruption_rate: *rate });
    }
    Ok(advice)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Region;

    fn feed(types: &str) -> String {
        format!(r#"{{"ranges": [], "spot_advisor": {{"us-east-1": {{"Linux": {{{types}}}, "Windows": {{}}}}}}}}"#)
    }

    #[test]
    fn advice_gives_rates_and_stands_in_for_missing_spot_prices() {
        let text = feed(r#""m5.large": {"s": 70, "r": 4}, "c5.large": {"s": 50, "r": 0}"#);
        let mut region = Region::built_in();
        region.apply_advice(&parse_spot_advisor(&text, "us-east-1").unwrap());
        region.estimate_spot_prices();
        let facts = |name: &str| region.types.iter().find(|facts| facts.name == name).unwrap();
        let figures = |name: &str| {
            let share = facts(name).spot.values().next().unwrap() / facts(name).price.unwrap();
            format!("{share:.2} {:.4}", facts(name).spot_advice.unwrap().interruption_rate)
        };
        assert_eq!(["m5.large", "c5.large", "r5.large"].map(figures), ["0.30 0.3000", "0.50 0.0250", "0.40 0.1625"]);
    }

    #[test]
    fn a_feed_that_cannot_be_used_says_why() {
        let cases = [
            ("<html>".to_owned(), "us-east-1", "as AWS serves it"),
            (feed(r#""m5.large": {"s": 70, "r": 4}"#), "eu-west-9", "no Linux types for eu-west-9"),
            (feed(r#""m5.large": {"s": 70, "r": 5}"#), "us-east-1", "m5.large.r is 5"),
        ];
        for (text, region, expected) in cases {
            let error = parse_spot_advisor(&text, region).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
