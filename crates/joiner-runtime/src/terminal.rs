//! What the commands of both binaries share: the flags that name a cluster, safe printing, prompts and exit codes.

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Args;

use crate::Api;

#[derive(Args)]
pub struct ClusterFlags {
    /// The kubeconfig file, in place of KUBECONFIG or ~/.kube/config
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context, in place of its current one
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

impl ClusterFlags {
    pub fn new(kubeconfig: Option<PathBuf>, context: Option<String>) -> Self {
        Self { kubeconfig, context }
    }

    /// Whether the user has named a cluster.
    pub fn are_given(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    pub async fn connect(&self) -> anyhow::Result<Api> {
        Api::from_kubeconfig(self.kubeconfig.as_deref(), self.context.as_deref()).await
    }
}

/// Names come from users' files and objects, and must not be able to drive the terminal.
pub fn printable(text: &str) -> String {
    let is_unsafe =
        |c: char| c.is_control() && c != '\n' || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

static IS_CLOSED: AtomicBool = AtomicBool::new(false);

/// Whether `print` has found that nobody reads any more.
pub fn is_closed() -> bool {
    IS_CLOSED.load(Ordering::Relaxed)
}

/// Prints to standard output. A closed pipe is no error, since `| head` is an ordinary way to read it.
pub fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => return Err(error.into()),
        outcome => IS_CLOSED.store(outcome.is_err(), Ordering::Relaxed),
    }
    Ok(())
}

/// Fails unless the next line of standard input is `answer`.
pub fn confirm(answer: &str) -> anyhow::Result<()> {
    eprint!("This cannot be undone. Type {} to go on: ", printable(answer));
    let mut line = String::new();
    std::io::stdin().read_line(&mut line)?;
    anyhow::ensure!(line.trim() == answer, "nothing was removed; --yes skips the question");
    Ok(())
}

/// Prints an error, line by line.
pub fn exit_code(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    for line in format!("{error:#}").lines() {
        eprintln!("error: {}", printable(line));
    }
    ExitCode::FAILURE
}
