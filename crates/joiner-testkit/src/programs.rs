//! Real servers, started by tests.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// A child process that is killed when it is dropped.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").expect("loopback has a free port").local_addr().expect("it is bound").port()
}

/// The folder of programs that `scripts/test` names in this variable; `None`, with a warning, if it is not set.
pub fn installed(variable: &str) -> Option<PathBuf> {
    let folder = std::env::var_os(variable).map(PathBuf::from);
    if folder.is_none() {
        // Written past the test harness, which would hide it.
        let _ = writeln!(std::io::stderr(), "NOT RUN: this test needs {variable}; use scripts/test");
    }
    folder
}

/// moto's stand-in for AWS, and its port.
pub fn moto(arguments: &[&Path]) -> Option<(Process, u16)> {
    let port = free_port();
    let mut command = Command::new(installed("JOINER_TOOLS")?.join("moto_server"));
    command
        .args(["-H", "127.0.0.1", "-p", &port.to_string()])
        .args(arguments)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut server = Process(command.spawn().expect("moto is installed"));
    while TcpStream::connect(("127.0.0.1", port)).is_err() {
        assert!(matches!(server.0.try_wait(), Ok(None)), "moto has exited");
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    Some((server, port))
}
