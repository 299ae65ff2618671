//! The controller for AWS. This crate only translates between Joiner and the official SDK.

mod convert;
mod launching;
mod sdk;

use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, bail};
use clap::{ArgAction, Args, Parser, Subcommand};
use joiner_ec2::api::Aws;
use joiner_ec2::{Overheads, Provider, ProviderSettings, Region};
use joiner_runtime::Api;
use joiner_runtime::flags::{self, Flags, switch};

use crate::sdk::Sdk;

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
    #[arg(long, env, hide = true)]
    interruption_queue: Option<String>,
    #[arg(long, env, hide = true, default_value = "false", value_parser = switch, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    enable_zonal_shift: bool,
    #[arg(long, hide = true, num_args = 0..=1, require_equals = true)]
    disable_dry_run: Option<Option<String>>,
    #[arg(long, hide = true)]
    ami_refresh_interval: Option<String>,
    #[arg(long, hide = true)]
    subnet_refresh_interval: Option<String>,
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
    for (is_set, feature) in [
        (given(aws.interruption_queue).is_some(), "--interruption-queue"),
        (aws.enable_zonal_shift, "--enable-zonal-shift"),
    ] {
        if is_set {
            tracing::error!(setting = feature, "this setting is not supported yet, and has no effect");
        }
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
