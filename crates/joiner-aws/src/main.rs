//! The controller for AWS. This crate only translates between Joiner and the official SDK.

mod clients;
mod convert;
mod launching;
mod measuring;
mod sdk;

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::{ArgAction, Args, CommandFactory, Parser, Subcommand};
use joiner_ec2::api::Aws;
use joiner_ec2::{Overheads, Provider, ProviderSettings, Region};
use joiner_runtime::Api;
use joiner_runtime::flags::{self, Flags, switch};

use crate::clients::Sdk;

/// Joiner's node autoscaler for AWS. It takes Karpenter's flags and environment variables.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    aws: AwsFlags,
    #[command(flatten)]
    common: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Print the region's instance types and prices, for `joiner plan --catalog`
    Catalog {
        /// Leave spot prices out
        #[arg(long)]
        no_spot: bool,
        /// The day on which the endpoint's prices held, if that is not today
        #[arg(long, value_name = "YYYY-MM-DD")]
        prices_dated: Option<jiff::civil::Date>,
    },
}

#[derive(Args)]
struct AwsFlags {
    /// The cluster's name (required)
    #[arg(long, env)]
    cluster_name: Option<String>,
    /// The API server's address for nodes; asked of EKS if missing
    #[arg(long, env)]
    cluster_endpoint: Option<String>,
    /// The cluster's CA for nodes, in base64; the controller's own if missing
    #[arg(long, env)]
    cluster_ca_bundle: Option<String>,
    /// Ask EKS, not the API server, for the Kubernetes version
    #[arg(long, env, default_value = "false", value_parser = switch, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    eks_control_plane: bool,
    /// Do not call the Pricing API, or clean up in IAM
    #[arg(long, env, default_value = "false", value_parser = switch, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    isolated_vpc: bool,
    /// The share of a machine's memory that its guest is assumed not to see
    #[arg(long, env, default_value_t = 0.075)]
    vm_memory_overhead_percent: f64,
    /// Network interfaces that hold no pods
    #[arg(long, env, default_value_t = 0)]
    reserved_enis: u16,
    /// The name of the SQS queue that gets EC2's warnings
    #[arg(long, env)]
    interruption_queue: Option<String>,
    /// Stay out of zones that an ARC zonal shift has closed
    #[arg(long, env, default_value = "false", value_parser = switch, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    enable_zonal_shift: bool,
    /// Do not check a class's permissions by dry runs
    #[arg(long, env, default_value = "false", value_parser = switch, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    disable_dry_run: bool,
    /// How often a class's images are looked up
    #[arg(long, env, default_value = "1m", value_parser = interval)]
    ami_refresh_interval: Duration,
    /// How often a class's subnets are looked up
    #[arg(long, env, default_value = "1m", value_parser = interval)]
    subnet_refresh_interval: Duration,
}

fn interval(text: &str) -> Result<Duration, String> {
    Some(flags::duration(text)?).filter(|span| span.as_secs() >= 60).ok_or("write 1m or more".into())
}

fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse_from(flags::arguments());
    joiner_runtime::block_on(match arguments.command {
        Some(Command::Catalog { no_spot, prices_dated }) => Box::pin(print_catalog(no_spot, prices_dated)),
        None => Box::pin(control(arguments.aws, arguments.common)),
    })
}

async fn control(aws: AwsFlags, common: Flags) -> anyhow::Result<()> {
    let given = |value: Option<String>| value.filter(|text| !text.is_empty());
    let cluster_name =
        given(aws.cluster_name).context("the cluster has no name; set --cluster-name or CLUSTER_NAME")?;
    if !(0.0..1.0).contains(&aws.vm_memory_overhead_percent) {
        bail!("--vm-memory-overhead-percent is {}; write a fraction such as 0.075", aws.vm_memory_overhead_percent);
    }
    joiner_runtime::logging::start(&common)?;
    flags::report_near_misses(&Arguments::command());
    let is_url = |text: &str| text.split_once("://").is_some_and(|(_, host)| !host.is_empty());
    if let Some(endpoint) = given(aws.cluster_endpoint.clone()).filter(|text| !is_url(text)) {
        bail!("--cluster-endpoint is {endpoint:?}; write a whole URL, starting with https://");
    }
    let (api, sdk) = (Api::connect().await?, Sdk::load().await?);
    let settings = ProviderSettings {
        region: sdk.region.clone(),
        cluster_name,
        cluster_endpoint: given(aws.cluster_endpoint),
        ca_bundle: given(aws.cluster_ca_bundle)
            .or_else(|| api.ca_bundle())
            .context("the cluster's CA is unknown; set --cluster-ca-bundle")?,
        isolated_vpc: aws.isolated_vpc,
        eks_control_plane: aws.eks_control_plane,
        overheads: Overheads { vm_memory: aws.vm_memory_overhead_percent, reserved_enis: aws.reserved_enis.into() },
        queue: given(aws.interruption_queue),
        follows_zonal_shift: aws.enable_zonal_shift,
        ignores_reservations: !common.feature_gates.is_on("ReservedCapacity"),
        skips_dry_runs: aws.disable_dry_run,
        is_read_only: common.shadow,
        subnet_interval: aws.subnet_refresh_interval,
        image_interval: aws.ami_refresh_interval,
    };
    joiner_runtime::run(&common, api, Arc::new(Provider::new(Arc::new(sdk), settings))).await
}

async fn print_catalog(no_spot: bool, prices_dated: Option<jiff::civil::Date>) -> anyhow::Result<()> {
    let sdk = Sdk::load().await?;
    let day = prices_dated.unwrap_or(jiff::ZonedDateTime::new(jiff::Timestamp::now(), jiff::tz::TimeZone::UTC).date());
    let mut region = Region::discover(&sdk, &sdk.region, day.to_string()).await?;
    region.load_list_prices(&sdk).await?;
    if !no_spot {
        region.load_spot_prices(&sdk).await?;
    }
    for subnet in sdk.subnets(&[]).await? {
        region
            .zones
            .iter_mut()
            .filter(|zone| zone.name == subnet.zone)
            .for_each(|zone| zone.id.clone_from(&subnet.zone_id));
    }
    Ok(std::io::stdout().write_all(region.to_text().as_bytes())?)
}
