//! `joiner teardown`: pools, then their nodes, then classes. The controller does the work, so it must still be running.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use clap::Args;
use joiner_api::Meta;
use joiner_api::aws::AWS;
use joiner_model::Kind;
use joiner_runtime::flags::duration;
use joiner_runtime::terminal::{ClusterFlags, confirm, print, printable};
use joiner_runtime::{Api, ApiError, Managed};
use serde_json::json;

use crate::output::counted;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    cluster: ClusterFlags,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// Only show what would be removed
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// When to stop waiting; running it again goes on from there
    #[arg(long, default_value = "30m", value_parser = duration)]
    timeout: Duration,
}

fn is_empty(left: &Managed) -> bool {
    left.pools.is_empty() && left.claims.is_empty() && left.nodes.is_empty() && left.classes.is_empty()
}

/// An object that cannot be read may be another provider's, or may stand for an instance that still needs its class.
fn refuse_unreadable(left: &Managed) -> anyhow::Result<()> {
    if left.unreadable.is_empty() {
        return Ok(());
    }
    let lines: Vec<String> = left.unreadable.iter().map(ToString::to_string).collect();
    bail!("{}\ncorrect what is named, and run this again", lines.join("\n"))
}

fn listing(server: &str, all: &Managed) -> String {
    let pools = all.pools.iter().map(|pool| {
        let claims = all.claims.iter().filter(|claim| claim.pool() == pool.metadata.name).count();
        format!("  NodePool {}, with {}\n", pool.metadata.name, counted(claims, "claim"))
    });
    let machines = format!(
        "  {} and {}, with their instances; their pods are evicted\n",
        counted(all.claims.len(), "NodeClaim"),
        counted(all.nodes.len(), "Node")
    );
    let classes = all.classes.iter().map(|class| {
        format!("  EC2NodeClass {}, with its launch templates and instance profiles\n", class.metadata.name)
    });
    format!("From {server}, in this order:\n{}", pools.chain([machines]).chain(classes).collect::<String>())
}

async fn delete<'a>(api: &Api, kind: Kind, all: impl Iterator<Item = &'a Meta>) -> Result<(), ApiError> {
    for meta in all.filter(|meta| !meta.is_deleting()) {
        match api
            .json("DELETE", &Api::path(kind, Some(&meta.into())), Some(&json!({"preconditions": {"uid": meta.uid}})))
            .await
        {
            Err(ApiError { code: Some(404 | 409), .. }) | Ok(_) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Deletes what may go now, and says what is being waited for; `None` once nothing is left.
async fn step(api: &Api, left: &Managed) -> Result<Option<String>, ApiError> {
    delete(api, Kind::NodePool, left.pools.iter().map(|pool| &pool.metadata)).await?;
    delete(api, Kind::NodeClaim, left.claims.iter().map(|claim| &claim.metadata)).await?;
    if left.pools.is_empty() && left.claims.is_empty() && left.nodes.is_empty() {
        delete(api, Kind::NodeClass(&AWS), left.classes.iter().map(|class| &class.metadata)).await?;
        return Ok((!left.classes.is_empty()).then(|| {
            format!("waiting for the clean-up of {} in AWS", counted(left.classes.len(), "EC2NodeClass object"))
        }));
    }
    let mut waits: BTreeMap<&str, usize> = BTreeMap::new();
    for claim in left.claims.iter().filter(|claim| claim.metadata.is_deleting()) {
        *waits.entry(Managed::wait_of(claim)).or_default() += 1;
    }
    let causes: String = waits.iter().take(5).map(|(cause, claims)| format!("; {claims}: {cause}")).collect();
    Ok(Some(format!(
        "waiting for {} and {}{causes}",
        counted(left.claims.len(), "claim"),
        counted(left.nodes.len(), "node")
    )))
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let api = arguments.cluster.connect().await?;
    let all =
        Managed::read(&api, &AWS).await.with_context(|| format!("cannot read the cluster at {}", api.server()))?;
    refuse_unreadable(&all)?;
    if is_empty(&all) {
        return print("There is nothing to remove.");
    }
    print(&printable(&listing(&api.server(), &all)))?;
    if arguments.dry_run {
        return Ok(());
    }
    if !arguments.yes {
        confirm("teardown")?;
    }
    let began = Instant::now();
    let mut last_progress = String::new();
    loop {
        let outcome = match Managed::read(&api, &AWS).await {
            Ok(left) => {
                refuse_unreadable(&left)?;
                step(&api, &left).await
            }
            Err(error) => Err(error),
        };
        let mut pause = Duration::from_secs(1);
        let progress = match outcome {
            Ok(None) => return print("All is removed. The controller can be uninstalled now."),
            Ok(Some(progress)) => progress,
            Err(error) if error.code.is_some_and(|code| code < 500 && code != 429) => bail!("{error}"),
            Err(error) => {
                pause = pause.max(error.retry_after);
                format!("waiting for the API server: {error}")
            }
        };
        if progress != last_progress {
            eprintln!("{}", printable(&progress));
            last_progress = progress;
        }
        if began.elapsed() >= arguments.timeout {
            bail!("still {last_progress}\nsee that the controller runs, remove what blocks it, and run this again");
        }
        tokio::time::sleep(pause).await;
    }
}
