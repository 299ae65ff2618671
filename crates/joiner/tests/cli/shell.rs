//! Manners towards shells, pipes and kubectl.

use crate::*;

#[test]
fn a_closed_pipe_is_no_error() {
    let mut child = command("plan examples/shop -o json").spawn().unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}

#[test]
fn colour_comes_only_when_it_is_wanted() {
    let has_colour = |forced: &str| {
        command("plan examples/shop").env("CLICOLOR_FORCE", forced).output().unwrap().stdout.contains(&0x1b)
    };
    assert!(has_colour("1") && !has_colour("0"));
}

#[test]
fn a_name_that_looks_like_a_heading_gets_no_colour() {
    let cluster = settled().export().to_string().replace("node-0", "Cannot");
    let mut child = command("status -f -").env("CLICOLOR_FORCE", "1").spawn().unwrap();
    child.stdin.take().unwrap().write_all(cluster.as_bytes()).unwrap();
    let text = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    assert!(text.starts_with("\x1b[1mBill:"), "{text}");
    assert!(text.lines().any(|line| line.starts_with("Cannot ")), "{text}");
}

#[test]
fn the_plugin_passes_on_arguments_output_and_exit_code() {
    let mut plugin = Command::new(env!("CARGO_BIN_EXE_kubectl-joiner"));
    plugin.env("JOINER_EKS_DAEMON_SETS", "false");
    let output = plugin.args(["plan", "../../examples/shop", "--detailed-exitcode"]).output().unwrap();
    assert_eq!((output.status.code(), output.stdout), (Some(2), run("plan examples/shop", "").stdout));
}

#[test]
fn bash_completes_commands() {
    let script = joiner("completions bash", "").unwrap()
        + "\nCOMP_WORDS=(joiner exp) COMP_CWORD=1; _joiner joiner exp joiner; echo ${COMPREPLY[@]}";
    assert_eq!(Command::new("bash").args(["-c", &script]).output().unwrap().stdout, b"explain\n");
}

#[test]
fn the_examples_are_written_but_never_over_a_users_file() {
    let folder = tempfile::tempdir().unwrap();
    let (path, timeline) = (folder.path().display(), folder.path().join("sale-day.yaml"));
    joiner(&format!("examples {path}"), "").unwrap();
    assert_eq!(joiner(&format!("plan {path}/shop"), ""), joiner("plan examples/shop", ""));
    std::fs::write(&timeline, "mine").unwrap();
    assert!(joiner(&format!("examples {path}"), "").is_err() && std::fs::read(timeline).unwrap() == b"mine");
}
