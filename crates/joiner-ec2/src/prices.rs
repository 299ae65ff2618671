//! Keeps the region's types and prices current, and says so when prices are only estimates.

use std::sync::Arc;

use joiner_api::Time;

use crate::api::AwsResult;
use crate::provider::hours;
use crate::{Provider, Region};

#[derive(Clone)]
pub struct Priced {
    pub region: Arc<Region>,
    pub problem: Option<String>,
    has_list_prices: bool,
    has_spot_prices: bool,
    refresh: Time,
}

/// Roughly what the region's list prices are, in its own currency, for each dollar in us-east-1. It keeps them
/// comparable with the region's real spot prices.
fn price_level(region: &str) -> f64 {
    [("cn-", 7.0), ("us-gov", 1.25)]
        .into_iter()
        .find(|(prefix, _)| region.starts_with(prefix))
        .map_or(1.0, |(_, level)| level)
}

impl Provider {
    pub(crate) fn has_pricing_api(&self) -> bool {
        !self.settings.isolated_vpc && !self.settings.region.starts_with("us-gov")
    }

    pub(crate) async fn priced_region(&self, now: Time) -> AwsResult<Priced> {
        let mut slot = self.priced.lock().await;
        if let Some(known) = slot.as_ref().filter(|known| now < known.refresh) {
            return Ok(known.clone());
        }
        let (aws, settings) = (self.aws.as_ref(), &self.settings);
        let mut region = match (Region::discover(aws, &settings.region, String::new()).await, slot.as_mut()) {
            (Ok(region), _) => region,
            (Err(error), None) => return Err(error),
            (Err(_), Some(known)) => {
                known.refresh = now + hours(1) / 6;
                return Ok(known.clone());
            }
        };
        let list_error = if self.has_pricing_api() { region.load_list_prices(aws).await.err() } else { None };
        let spot_error = region.load_spot_prices(aws).await.err();
        let known = slot.as_ref();
        if let Some(known) = known {
            region.inherit_prices(&known.region, known.has_list_prices.then_some(1.0), known.has_spot_prices);
        }
        let (has_list_prices, has_spot_prices) =
            (region.types.iter().any(|facts| facts.price.is_some()), region.has_spot_prices());
        let mut problems: Vec<String> = Vec::new();
        if !has_list_prices {
            let built_in = Region::built_in();
            region.inherit_prices(&built_in, Some(price_level(&settings.region)), false);
            problems.push(format!(
                "on-demand prices are estimated from those of {} on {}",
                built_in.region, built_in.prices_dated
            ));
        }
        if !has_spot_prices {
            region.estimate_spot_prices();
            problems.push("spot prices are estimated from on-demand prices".into());
        }
        let errors: Vec<_> = list_error.iter().chain(&spot_error).collect();
        problems.extend(errors.iter().map(|error| format!("{} failed with {}", error.action, error.code)));
        let priced = Priced {
            region: known
                .map(|known| known.region.clone())
                .filter(|known| **known == region)
                .unwrap_or_else(|| Arc::new(region)),
            problem: (!problems.is_empty()).then(|| problems.join("; ")),
            has_list_prices,
            has_spot_prices,
            refresh: now + if errors.is_empty() { hours(12) } else { hours(1) / 6 },
        };
        Ok(slot.insert(priced).clone())
    }
}
