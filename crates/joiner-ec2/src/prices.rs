//! Owns the region's instance types and prices, keeps them current, and says so when prices are only estimates.
//! `resolve` builds catalogues from them, and `fleet` looks up types in them.

use std::sync::Arc;
use std::time::Duration;

use futures::lock::Mutex;
use joiner_api::Time;

use crate::api::AwsResult;
use crate::{Provider, Region};

const REFRESH: Duration = Duration::from_hours(12);
const RETRY: Duration = Duration::from_mins(10);
/// A retry loads all prices again, which interruption rates are not urgent enough to ask for more often.
const RETRY_FOR_ADVICE: Duration = Duration::from_hours(1);

#[derive(Default)]
pub struct PriceCache {
    latest: Mutex<Option<PricedRegion>>,
    /// This lock is held while prices load, so that readers of `latest` need not wait.
    loading: Mutex<()>,
}

#[derive(Clone)]
pub struct PricedRegion {
    pub region: Arc<Region>,
    /// Which prices are estimates, and which lookups failed.
    pub problem: Option<String>,
    /// Why the Spot Instance Advisor's feed could not be used.
    pub advice_problem: Option<String>,
    has_list_prices: bool,
    has_spot_prices: bool,
    refresh_at: Time,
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

    /// Returns the last known types, however old they are, so that a launch never waits for a refresh.
    pub(crate) async fn known_region(&self, now: Time) -> AwsResult<Arc<Region>> {
        let known = self.prices.latest.lock().await.clone();
        match known {
            Some(known) => Ok(known.region),
            None => Ok(self.priced_region(now).await?.region),
        }
    }

    /// One caller refreshes what is due, and the others go on with what is known.
    pub(crate) async fn priced_region(&self, now: Time) -> AwsResult<PricedRegion> {
        let _guard = match self.prices.loading.try_lock() {
            Some(guard) => guard,
            None => {
                if let Some(known) = self.prices.latest.lock().await.clone() {
                    return Ok(known);
                }
                self.prices.loading.lock().await
            }
        };
        let known = self.prices.latest.lock().await.clone();
        let priced = match known {
            Some(known) if now < known.refresh_at => known,
            _ => self.load_prices(known.as_ref(), now).await?,
        };
        *self.prices.latest.lock().await = Some(priced.clone());
        Ok(priced)
    }

    async fn load_prices(&self, known: Option<&PricedRegion>, now: Time) -> AwsResult<PricedRegion> {
        let aws = self.aws.as_ref();
        let settings = &self.settings;
        let mut region = match (Region::discover(aws, &settings.region, String::new()).await, known) {
            (Ok(region), _) => region,
            (Err(error), None) => return Err(error),
            (Err(_), Some(known)) => return Ok(PricedRegion { refresh_at: now + RETRY, ..known.clone() }),
        };
        let list_error = if self.has_pricing_api() { region.load_list_prices(aws).await.err() } else { None };
        let spot_error = region.load_spot_prices(aws).await.err();
        if let Some(known) = known {
            region.inherit_prices(&known.region, known.has_list_prices.then_some(1.0), known.has_spot_prices);
        }
        let has_list_prices = region.types.iter().any(|facts| facts.price.is_some());
        let has_spot_prices = region.has_spot_prices();
        let mut problems: Vec<String> = Vec::new();
        let (advice, advice_problem) = match aws.spot_advice().await {
            Ok(advice) => (advice, None),
            Err(problem) => (
                known.map(|known| known.region.advice()).unwrap_or_default(),
                Some(format!("spot interruption rates are out of date or missing: {problem}")),
            ),
        };
        region.apply_advice(&advice);
        let unless_failed = if advice_problem.is_some() { RETRY_FOR_ADVICE } else { REFRESH };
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
        Ok(PricedRegion {
            region: known
                .map(|known| known.region.clone())
                .filter(|known| **known == region)
                .unwrap_or_else(|| Arc::new(region)),
            problem: (!problems.is_empty()).then(|| problems.join("; ")),
            advice_problem,
            has_list_prices,
            has_spot_prices,
            refresh_at: now + if errors.is_empty() { unless_failed } else { RETRY },
        })
    }
}
