//! The controller for AWS. This crate only translates between Joiner and the official SDK.

mod clients;
mod convert;
mod launching;
mod measuring;
mod proxy;
mod sdk;
#[cfg(test)]
mod tests;
mod upkeep;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::{Args, CommandFactory, Parser, Subcommand};
use joiner_ec2::api::Aws;
use joiner_ec2::{AwsGates, Overheads, Provider, ProviderSettings, Region};
use joiner_runtime::Api;
use joiner_runtime::doctor::DoctorFlags;
use joiner_runtime::flags::{self, Flags, Gates, Switch};
use joiner_runtime::terminal::exit_code;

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
    /// Do the checks of `joiner doctor`, and try the IAM permissions of the credentials at hand
    Doctor(DoctorFlags),
    /// Remove the instances, launch templates and instance profiles of a cluster that is gone
    Sweep {
        /// Do not ask
        #[arg(short, long)]
        yes: bool,
        /// Only show what would be removed
        #[arg(long, conflicts_with = "yes")]
        dry_run: bool,
    },
}

#[derive(Args)]
struct AwsFlags {
    /// The cluster's name (required)
    #[arg(long, env, global = true)]
    cluster_name: Option<String>,
    /// The API server's address for nodes; asked of EKS if missing
    #[arg(long, env)]
    cluster_endpoint: Option<String>,
    /// The cluster's CA for nodes, in base64; the controller's own if missing
    #[arg(long, env)]
    cluster_ca_bundle: Option<String>,
    /// Ask EKS, not the API server, for the Kubernetes version
    #[arg(long, env, switch = false)]
    eks_control_plane: bool,
    /// Do not call the Pricing API, or clean up in IAM
    #[arg(long, env, switch = false)]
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
    /// The Spot Instance Advisor's feed, so that spot types are weighed by how often they are interrupted
    #[arg(long, env, value_name = "FILE|URL", hide_env_values = true)]
    spot_advisor: Option<String>,
    /// Stay out of zones that an ARC zonal shift has closed
    #[arg(long, env, switch = false)]
    enable_zonal_shift: bool,
    /// Do not check a class's permissions by dry runs
    #[arg(long, env, switch = false)]
    disable_dry_run: bool,
    /// How often a class's images are looked up
    #[arg(long, env, default_value = "1m", value_parser = interval)]
    ami_refresh_interval: Duration,
    /// How often a class's subnets are looked up
    #[arg(long, env, default_value = "1m", value_parser = interval)]
    subnet_refresh_interval: Duration,
    /// How often a class's security groups are looked up
    #[arg(long, env, default_value = "1m", value_parser = interval)]
    security_group_refresh_interval: Duration,
    /// The gates that are particular to AWS: Name=true or Name=false, separated by commas
    #[arg(long, env, default_value = "")]
    aws_feature_gates: Gates,
}

fn interval(text: &str) -> Result<Duration, String> {
    Some(flags::duration(text)?).filter(|span| span.as_secs() >= 60).ok_or("write 1m or more".into())
}

impl AwsFlags {
    /// The region is left empty.
    fn settings(&self, common: &Flags) -> anyhow::Result<ProviderSettings> {
        let given = |value: &Option<String>| value.clone().filter(|text| !text.is_empty());
        let cluster_name =
            given(&self.cluster_name).context("the cluster has no name; set --cluster-name or CLUSTER_NAME")?;
        if !(0.0..1.0).contains(&self.vm_memory_overhead_percent) {
            bail!(
                "--vm-memory-overhead-percent is {}; write a fraction such as 0.075",
                self.vm_memory_overhead_percent
            );
        }
        let cluster_endpoint = given(&self.cluster_endpoint);
        let is_url = |text: &str| text.split_once("://").is_some_and(|(_, host)| !host.is_empty());
        if let Some(endpoint) = cluster_endpoint.as_ref().filter(|text| !is_url(text)) {
            bail!("--cluster-endpoint is {endpoint:?}; write a whole URL, starting with https://");
        }
        Ok(ProviderSettings {
            region: String::new(),
            cluster_name,
            cluster_endpoint,
            ca_bundle: self.cluster_ca_bundle.clone().unwrap_or_default(),
            isolated_vpc: self.isolated_vpc,
            eks_control_plane: self.eks_control_plane,
            overheads: Overheads {
                vm_memory: self.vm_memory_overhead_percent,
                reserved_enis: self.reserved_enis.into(),
            },
            queue: given(&self.interruption_queue),
            follows_zonal_shift: self.enable_zonal_shift,
            ignores_reservations: common.policies.feature_gates.get("ReservedCapacity") == Some(false),
            skips_dry_runs: self.disable_dry_run,
            is_read_only: common.shadow,
            subnet_interval: self.subnet_refresh_interval,
            image_interval: self.ami_refresh_interval,
            security_group_interval: self.security_group_refresh_interval,
            gates: AwsGates::default().with(|gate| self.aws_feature_gates.get(gate)),
        })
    }
}

async fn provider(settings: ProviderSettings, spot_advisor: Option<String>) -> anyhow::Result<Arc<Provider>> {
    let sdk = Sdk { spot_advisor, ..Sdk::load(aws_config::ConfigLoader::default()).await? };
    let region = sdk.region.clone();
    Ok(Arc::new(Provider::new(Arc::new(sdk), ProviderSettings { region, ..settings })))
}

async fn run(Arguments { command, aws, common }: Arguments, unknown_flags: Vec<String>) -> anyhow::Result<()> {
    let spot_advisor = aws.spot_advisor.clone().filter(|location| !location.is_empty());
    match command {
        Some(Command::Catalog { no_spot, prices_dated }) => print_catalog(no_spot, prices_dated).await,
        Some(Command::Doctor(flags)) => {
            let settings = ProviderSettings { is_read_only: true, ..aws.settings(&common)? };
            let api = flags.cluster.connect().await?;
            upkeep::doctor(&api, &provider(settings, spot_advisor).await?, &flags).await
        }
        Some(Command::Sweep { yes, dry_run }) => {
            let settings = aws.settings(&common)?;
            upkeep::sweep(&*provider(settings.clone(), None).await?, &settings.cluster_name, yes, dry_run).await
        }
        None => {
            let mut settings = aws.settings(&common)?;
            joiner_runtime::logging::start(&common)?;
            flags::report_unknown_settings(&Arguments::command(), &unknown_flags);
            aws.aws_feature_gates.report_unknown(joiner_api::aws::AWS.gates);
            let api = Api::connect().await?;
            if settings.ca_bundle.is_empty() {
                settings.ca_bundle = api.ca_bundle().context("the cluster's CA is unknown; set --cluster-ca-bundle")?;
            }
            joiner_runtime::run(&common, api, provider(settings, spot_advisor).await?).await
        }
    }
}

fn main() -> ExitCode {
    let (arguments, unknown_flags) = flags::without_unknown_flags(&Arguments::command(), flags::arguments().collect());
    exit_code(joiner_runtime::block_on(Box::pin(run(Arguments::parse_from(arguments), unknown_flags))))
}

async fn print_catalog(no_spot: bool, prices_dated: Option<jiff::civil::Date>) -> anyhow::Result<()> {
    let sdk = Sdk::load(aws_config::ConfigLoader::default()).await?;
    let day = prices_dated.unwrap_or(jiff::ZonedDateTime::new(jiff::Timestamp::now(), jiff::tz::TimeZone::UTC).date());
    let mut region = Region::discover(&sdk, &sdk.region, day.to_string()).await?;
    region.load_list_prices(&sdk).await?;
    if !no_spot {
        region.load_spot_prices(&sdk).await?;
    }
    for subnet in sdk.subnets(&[]).await? {
        for zone in region.zones.iter_mut().filter(|zone| zone.name == subnet.zone) {
            zone.id.clone_from(&subnet.zone_id);
        }
    }
    Ok(std::io::stdout().write_all(region.to_text().as_bytes())?)
}
