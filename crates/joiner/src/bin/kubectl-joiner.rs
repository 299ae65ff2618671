//! kubectl finds a plugin by this name. It runs the `joiner` that is installed beside it.

use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let program = std::env::current_exe().unwrap_or_default().with_file_name("joiner");
    match Command::new(&program).args(std::env::args_os().skip(1)).status() {
        Ok(status) => ExitCode::from(status.code().and_then(|code| u8::try_from(code).ok()).unwrap_or(1)),
        Err(error) => {
            eprintln!("error: cannot run {}: {error}; install joiner beside kubectl-joiner", program.display());
            ExitCode::FAILURE
        }
    }
}
