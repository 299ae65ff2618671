//! Deals with settings that the controller does not have. A newer Karpenter's flag gets a warning, so that its command
//! line still starts. A misspelt flag is left for the parser to refuse, since it could be `--shadow`.

use std::ffi::OsString;

use clap::{Arg, Command};

pub fn is_misspelling(typed: &str, known: &str) -> bool {
    strsim::damerau_levenshtein(&typed.to_lowercase(), &known.to_lowercase()) <= 2
}

/// Returns the arguments to parse, and the names of the flags that were taken out. A subcommand takes only its own.
pub fn without_unknown_flags(command: &Command, arguments: Vec<OsString>) -> (Vec<OsString>, Vec<String>) {
    if arguments.iter().any(|argument| command.find_subcommand(argument).is_some()) {
        return (arguments, Vec::new());
    }
    let commands = command.get_subcommands().chain([command]);
    let known: Vec<&str> =
        commands.flat_map(Command::get_arguments).filter_map(Arg::get_long).chain(["help", "version"]).collect();
    let mut kept = Vec::new();
    let mut unknown = Vec::new();
    let mut rest = arguments.into_iter().peekable();
    while let Some(argument) = rest.next() {
        let text = argument.to_string_lossy();
        let name = text.strip_prefix("--").and_then(|flag| flag.split('=').next()).unwrap_or_default();
        if name.is_empty() || known.iter().any(|known| is_misspelling(name, known)) {
            kept.push(argument);
            continue;
        }
        if !text.contains('=') {
            rest.next_if(|value| !value.to_string_lossy().starts_with("--"));
        }
        unknown.push(format!("--{name}"));
    }
    (kept, unknown)
}

/// Logs these flags, and each environment variable whose name is a typo away from a setting's.
pub fn report_unknown_settings(command: &Command, unknown_flags: &[String]) {
    for flag in unknown_flags {
        tracing::error!(flag, "this flag is unknown, and has no effect");
    }
    let known: Vec<&str> = command.get_arguments().filter_map(|argument| argument.get_env()?.to_str()).collect();
    for variable in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let nearest = known.iter().find(|name| name.len() > 8 && is_misspelling(&variable, name));
        if let Some(nearest) = nearest.filter(|_| !known.contains(&variable.as_str())) {
            tracing::error!(variable, nearest, "this variable is no setting, and has no effect");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(line: &str) -> (String, Vec<String>) {
        let flag = |name: &'static str| Arg::new(name).long(name);
        let command = Command::new("controller")
            .args([flag("shadow"), flag("log-level")])
            .subcommand(Command::new("sweep").arg(flag("dry-run")));
        let (kept, unknown) = without_unknown_flags(&command, line.split(' ').map(OsString::from).collect());
        (kept.join(" ".as_ref()).into_string().unwrap(), unknown)
    }

    #[test]
    fn a_flag_of_a_newer_release_is_taken_out_with_its_value() {
        let (kept, unknown) = split("controller --warm-pools --log-level debug --warm-size -1 --warm-for=1h --shadow");
        assert_eq!(kept, "controller --log-level debug --shadow");
        assert_eq!(unknown, ["--warm-pools", "--warm-size", "--warm-for"]);
    }

    #[test]
    fn what_may_be_a_mistake_is_left_to_be_refused() {
        for line in ["controller --shadwo", "controller --dry-run", "controller sweep --everything"] {
            assert_eq!(split(line), (line.to_owned(), Vec::new()));
        }
    }
}
