//! Chooses the instance types and prices that a command works with: the built-in ones, or those of `--catalog`.

pub mod price_list;
mod regions;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::anyhow;
use clap::Args;
use joiner_api::{Ec2NodeClass, NodePool, Operator, keys};
use joiner_ec2::Region;
use joiner_model::{Node, Zone};
use serde::Serialize;

use crate::input::Source;

#[derive(Args)]
pub struct CatalogFlag {
    /// Instance types and prices from `joiner catalog` or `joiner-aws catalog`, in place of the built-in ones
    #[arg(long, value_name = "FILE")]
    catalog: Option<PathBuf>,
    /// Use this region's zones and instance types [default: that of the nodes or of the pools' zones, or else us-east-1]
    #[arg(long, conflicts_with = "catalog")]
    region: Option<String>,
    /// The Spot Instance Advisor's feed, for each spot type's savings and how often it is interrupted
    #[arg(long, value_name = "FILE|URL")]
    spot_advisor: Option<String>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Prices {
    region: String,
    dated: String,
    pub spot_is_estimate: bool,
    is_for_other_zones: bool,
    /// The region that is planned for, if the prices are another's.
    #[serde(skip_serializing_if = "Option::is_none")]
    estimated_for: Option<String>,
    #[serde(skip)]
    has_spot_advice: bool,
}

/// The region of the first zone that a pool asks for, if none of those that it asks for is in the catalogue.
fn region_of_pools(pools: &[NodePool], catalog: &Region) -> Option<&'static str> {
    let requirements = pools.iter().flat_map(|pool| &pool.spec.template.spec.requirements);
    let mut on_zones =
        requirements.filter(|test| keys::canonical(&test.key) == keys::ZONE && test.operator == Operator::In);
    let is_known = |name: &String| catalog.zones.iter().any(|zone| zone.name == *name);
    let elsewhere = on_zones.find(|test| !test.values.iter().any(is_known))?;
    elsewhere.values.iter().find_map(|zone| regions::region_of_zone(zone))
}

impl CatalogFlag {
    /// The built-in catalogue is moved to the zones that the classes and nodes are in.
    pub fn load<'a>(
        &self,
        pools: &[NodePool],
        classes: impl IntoIterator<Item = &'a Ec2NodeClass>,
        nodes: impl Iterator<Item = &'a Arc<Node>>,
    ) -> anyhow::Result<(Region, Prices)> {
        let mut region = match self.catalog.as_deref().map(Source::read).transpose()? {
            Some(source) => Region::parse(&source.text)
                .map_err(|problem| anyhow!("{}: {problem}; write it again with `joiner-aws catalog`", source.name))?,
            None => Region::built_in(),
        };
        let priced_in = region.region.clone();
        let subnets = classes.into_iter().flat_map(|class| &class.status.subnets);
        let of_node = |node: &'a Arc<Node>| {
            Some((node.metadata.label(keys::ZONE)?, node.metadata.label(keys::ZONE_ID).unwrap_or_default()))
        };
        let seen: BTreeMap<&str, &str> =
            nodes.filter_map(of_node).chain(subnets.map(|subnet| (&*subnet.zone, &*subnet.zone_id))).collect();
        let wanted = self.region.as_deref().or_else(|| region_of_pools(pools, &region).filter(|_| seen.is_empty()));
        if let Some(name) = wanted.filter(|_| self.catalog.is_none()) {
            region = regions::built_in(name)?;
        }
        let is_elsewhere = seen.keys().any(|name| region.zones.iter().all(|zone| zone.name != *name));
        if is_elsewhere && self.catalog.is_some() {
            crate::output::note(&format!(
                "the catalogue is for {}, and lacks some of the cluster's zones",
                region.region
            ));
        }
        let mut prices = Prices {
            is_for_other_zones: is_elsewhere && self.catalog.is_none(),
            region: priced_in,
            estimated_for: None,
            dated: region.prices_dated.clone(),
            has_spot_advice: self.spot_advisor.is_some(),
            spot_is_estimate: !region.has_spot_prices(),
        };
        if prices.is_for_other_zones {
            region.move_to(seen.into_iter().map(|(name, id)| Zone { name: name.into(), id: id.into() }).collect());
        }
        prices.estimated_for = Some(region.region.clone()).filter(|name| *name != prices.region);
        if let Some(location) = &self.spot_advisor {
            let text = joiner_runtime::feed::read(location).map_err(|error| anyhow!("{location}: {error:#}"))?;
            let advice = joiner_ec2::parse_spot_advisor(&text, &region.region);
            region.apply_advice(&advice.map_err(|problem| anyhow!("{location}: {problem}"))?);
        }
        if prices.spot_is_estimate {
            region.estimate_spot_prices();
        }
        Ok((region, prices))
    }
}

impl Prices {
    pub fn note(&self, uses_spot: bool) -> String {
        let caveat = if !uses_spot || !self.spot_is_estimate {
            ""
        } else if self.has_spot_advice {
            " Spot is an estimate, from the Spot Instance Advisor's savings; --catalog takes real prices."
        } else {
            " Spot is an estimate, 40% of list; --catalog takes real prices."
        };
        let moved = if self.is_for_other_zones { ", standing in for the cluster's own zones" } else { "" };
        let estimate = self.estimated_for.as_ref().map_or(String::new(), |name| {
            format!(" For {name} they are estimates; `joiner catalog --region {name}` gets its real ones.")
        });
        format!("Prices: {} on {}{moved}.{estimate}{caveat}", self.region, self.dated)
    }
}
