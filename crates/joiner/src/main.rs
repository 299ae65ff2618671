//! What a person runs.

mod catalogs;
mod input;
mod lines;
mod output;
mod plan;
mod run;
mod simulate;
mod teardown;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use joiner_runtime::doctor::{self, DoctorFlags};

/// Plans, simulates and runs a Kubernetes node autoscaler that reads Karpenter's objects.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the nodes that manifests would get, and the bill. Needs no cluster and no AWS account
    Plan(plan::Arguments),
    /// Run the real engine on manifests in virtual time. Needs no cluster and no AWS account
    Simulate(simulate::Arguments),
    /// Run the controller on a test cluster, with make-believe machines
    Run(Box<run::Arguments>),
    /// Check the CRDs, the lease, the controller's rights, pools, classes and claims, and say how to mend each fault
    Doctor(DoctorFlags),
    /// Remove every NodePool, its nodes, and then every EC2NodeClass, while the controller still runs
    Teardown(teardown::Arguments),
    /// Print the CustomResourceDefinitions, for `kubectl apply --server-side -f -`
    Crds,
}

fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Plan(arguments) => plan::run(&arguments),
        Command::Simulate(arguments) => simulate::run(&arguments),
        Command::Run(arguments) => run::run(*arguments),
        Command::Doctor(flags) => joiner_runtime::block_on(Box::pin(async move {
            doctor::report(&doctor::examine(&flags.cluster.connect().await?, &flags).await?, &flags)
        })),
        Command::Teardown(arguments) => joiner_runtime::block_on(Box::pin(teardown::run(arguments))),
        Command::Crds => output::print_json(
            &serde_json::json!({"apiVersion": "v1", "kind": "List", "items": joiner_api::crd::all()}),
        ),
    };
    joiner_runtime::terminal::exit_code(result)
}
