//! The instance types and prices to work with.

use std::path::PathBuf;

use anyhow::anyhow;
use clap::Args;
use joiner_ec2::Region;
use serde::Serialize;

use crate::input::Source;

#[derive(Args)]
pub struct CatalogFlag {
    /// Instance types and prices from `joiner-aws catalog`, in place of the built-in us-east-1
    #[arg(long, value_name = "FILE")]
    catalog: Option<PathBuf>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Prices {
    region: String,
    dated: String,
    pub spot_is_estimate: bool,
}

impl CatalogFlag {
    pub fn load(&self) -> anyhow::Result<(Region, Prices)> {
        let mut region = match self.catalog.as_deref().map(Source::read).transpose()? {
            Some(source) => Region::parse(&source.text)
                .map_err(|problem| anyhow!("{}: {problem}; write it again with `joiner-aws catalog`", source.name))?,
            None => Region::built_in(),
        };
        let prices = Prices {
            region: region.region.clone(),
            dated: region.prices_dated.clone(),
            spot_is_estimate: !region.has_spot_prices(),
        };
        if prices.spot_is_estimate {
            region.estimate_spot_prices();
        }
        Ok((region, prices))
    }
}

impl Prices {
    pub fn note(&self, uses_spot: bool) -> String {
        let caveat = if uses_spot && self.spot_is_estimate {
            " Spot is an estimate, 40% of list; --catalog takes real prices."
        } else {
            ""
        };
        format!("Prices: {} on {}.{caveat}", self.region, self.dated)
    }
}
