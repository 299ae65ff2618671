//! The SDK's clients, configured as AWS's own tools are.

use std::time::Duration;

use anyhow::Context;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{AppName, BehaviorVersion, ConfigLoader, Region, SdkConfig};
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use joiner_runtime::Pacer;

use crate::measuring::Measuring;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// DescribeImages can take many seconds when all is well.
const EC2_LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
/// A page of prices is about a megabyte.
const PRICING_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Sdk {
    pub region: String,
    /// The path or URL of the Spot Instance Advisor's feed.
    pub spot_advisor: Option<String>,
    pub ec2: aws_sdk_ec2::Client,
    /// For requests whose outcome must be known try by try.
    pub ec2_once: aws_sdk_ec2::Client,
    /// For what a class's answer waits for, but can do without.
    pub ec2_lookups: aws_sdk_ec2::Client,
    pub eks: aws_sdk_eks::Client,
    pub iam: aws_sdk_iam::Client,
    pub pricing: aws_sdk_pricing::Client,
    pub shifts: aws_sdk_arczonalshift::Client,
    pub sqs: aws_sdk_sqs::Client,
    pub ssm: aws_sdk_ssm::Client,
    // A little under what EC2 grants a new account for each action.
    pub fleets: Pacer,
    pub new_templates: Pacer,
    pub old_templates: Pacer,
    pub dry_runs: Pacer,
    pub reads: Pacer,
    pub terminations: Pacer,
    pub taggings: Pacer,
}

/// The system's authorities, and those in `AWS_CA_BUNDLE`, which this SDK does not read by itself.
fn trust() -> anyhow::Result<TlsContext> {
    let mut store = TrustStore::default();
    if let Some(path) = std::env::var("AWS_CA_BUNDLE").ok().filter(|path| !path.is_empty()) {
        let pem = std::fs::read_to_string(&path)
            .with_context(|| format!("AWS_CA_BUNDLE names {path}, which cannot be read"))?;
        anyhow::ensure!(
            pem.contains("-----BEGIN CERTIFICATE-----"),
            "AWS_CA_BUNDLE names {path}, which holds no PEM certificate"
        );
        store.add_pem_certificate(pem);
    }
    Ok(TlsContext::builder().with_trust_store(store).build()?)
}

async fn config(loader: ConfigLoader) -> anyhow::Result<SdkConfig> {
    let trust = trust()?;
    let proxy = crate::proxy::from_env()?;
    let http = aws_smithy_http_client::Builder::new().build_with_connector_fn(move |settings, components| {
        let mut connector =
            aws_smithy_http_client::ConnectorBuilder::default().tls_provider(Provider::Rustls(CryptoMode::Ring));
        connector.set_connector_settings(settings.cloned());
        connector.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
        connector.tls_context(trust.clone()).proxy_config(proxy.clone()).build()
    });
    let timeouts = TimeoutConfig::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .operation_attempt_timeout(Duration::from_secs(90))
        .build();
    let name = AppName::new(concat!("karpenter.sh-joiner-", env!("CARGO_PKG_VERSION")))?;
    Ok(loader
        .behavior_version(BehaviorVersion::latest())
        .http_client(http)
        .timeout_config(timeouts)
        .app_name(name)
        .load()
        .await)
}

/// For services that a launch can do without. The limit covers all tries of a call, so that one which hangs is soon
/// replaced by its last answer.
fn with_time_limit(config: &SdkConfig, limit: Duration) -> SdkConfig {
    let timeouts = TimeoutConfig::builder().connect_timeout(CONNECT_TIMEOUT).operation_timeout(limit).build();
    config.to_builder().timeout_config(timeouts).build()
}

macro_rules! client {
    ($sdk:ident, $config:expr) => {
        $sdk::Client::from_conf($sdk::config::Builder::from($config).interceptor(Measuring).build())
    };
}

impl Sdk {
    pub async fn load(loader: ConfigLoader) -> anyhow::Result<Self> {
        let config = config(loader).await?;
        let region = config.region().context("the AWS region is unknown; set AWS_REGION")?.to_string();
        let pricing_regions = [("ap-", "ap-south-1"), ("cn-", "cn-northwest-1"), ("eu-", "eu-central-1")];
        let pricing_region = pricing_regions
            .into_iter()
            .find(|(prefix, _)| region.starts_with(prefix))
            .map_or("us-east-1", |(_, name)| name);
        let lookups = with_time_limit(&config, LOOKUP_TIMEOUT);
        let pricing =
            with_time_limit(&config, PRICING_TIMEOUT).to_builder().region(Region::new(pricing_region)).build();
        Ok(Self {
            region,
            spot_advisor: None,
            ec2: client!(aws_sdk_ec2, &config),
            ec2_once: client!(aws_sdk_ec2, &config.to_builder().retry_config(RetryConfig::disabled()).build()),
            ec2_lookups: client!(aws_sdk_ec2, &with_time_limit(&config, EC2_LOOKUP_TIMEOUT)),
            eks: client!(aws_sdk_eks, &lookups),
            iam: client!(aws_sdk_iam, &lookups),
            pricing: client!(aws_sdk_pricing, &pricing),
            shifts: client!(aws_sdk_arczonalshift, &lookups),
            sqs: client!(aws_sdk_sqs, &config),
            ssm: client!(aws_sdk_ssm, &lookups),
            fleets: Pacer::new(45, 5),
            new_templates: Pacer::new(45, 5),
            old_templates: Pacer::new(45, 5),
            dry_runs: Pacer::new(4, 2),
            reads: Pacer::new(50, 10),
            terminations: Pacer::new(50, 5),
            taggings: Pacer::new(50, 5),
        })
    }
}
