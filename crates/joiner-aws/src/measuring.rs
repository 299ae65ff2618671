//! Counts and times every AWS request, under the names that Karpenter's dashboards use.

use std::time::Instant;

use aws_smithy_runtime_api::box_error::BoxError;
use aws_smithy_runtime_api::client::interceptors::Intercept;
use aws_smithy_runtime_api::client::interceptors::context::{
    BeforeTransmitInterceptorContextRef, FinalizerInterceptorContextRef,
};
use aws_smithy_runtime_api::client::orchestrator::Metadata;
use aws_smithy_runtime_api::client::runtime_components::RuntimeComponents;
use aws_smithy_types::config_bag::{ConfigBag, Storable, StoreReplace};
use joiner_engine::{Measure, Sample};

#[derive(Debug)]
pub struct Measuring;

#[derive(Clone, Copy, Debug)]
struct Attempts {
    first: Instant,
    last: Instant,
    retries: u32,
}

impl Storable for Attempts {
    type Storer = StoreReplace<Self>;
}

fn record<const N: usize>(
    context: &FinalizerInterceptorContextRef<'_>,
    bag: &ConfigBag,
    samples: impl Fn(&Attempts) -> [(Measure, &'static str, f64); N],
) -> Result<(), BoxError> {
    if let Some((call, attempts)) = bag.load::<Metadata>().zip(bag.load::<Attempts>()) {
        let code = context.response().map_or(0, |response| response.status().as_u16()).to_string();
        let labels = [("service", call.service()), ("action", call.name()), ("code", &code)];
        for (measure, name, value) in samples(attempts) {
            joiner_runtime::record(Sample::new(measure, name, &labels, value));
        }
    }
    Ok(())
}

impl Intercept for Measuring {
    fn name(&self) -> &'static str {
        "Measuring"
    }

    fn read_before_attempt(
        &self,
        _: &BeforeTransmitInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        bag: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let last = Instant::now();
        let earlier = bag.load::<Attempts>().copied();
        let (first, retries) = earlier.map_or((last, 0), |earlier| (earlier.first, earlier.retries + 1));
        bag.interceptor_state().store_put(Attempts { first, last, retries });
        Ok(())
    }

    fn read_after_attempt(
        &self,
        context: &FinalizerInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        bag: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        record(context, bag, |attempts| {
            [
                (Measure::Counter, "aws_sdk_go_request_attempt_total", 1.0),
                (
                    Measure::Histogram,
                    "aws_sdk_go_request_attempt_duration_seconds",
                    attempts.last.elapsed().as_secs_f64(),
                ),
            ]
        })
    }

    fn read_after_execution(
        &self,
        context: &FinalizerInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        bag: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        record(context, bag, |attempts| {
            [
                (Measure::Counter, "aws_sdk_go_request_total", 1.0),
                (Measure::Histogram, "aws_sdk_go_request_duration_seconds", attempts.first.elapsed().as_secs_f64()),
                (Measure::Histogram, "aws_sdk_go_request_retry_count", attempts.retries.into()),
            ]
        })
    }
}
