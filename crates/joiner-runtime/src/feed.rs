//! Reads a feed that the user names by a path or a URL.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, ensure};
use encoding_rs_io::DecodeReaderBytes;
use ureq::tls::{RootCerts, TlsConfig};

const MAX_MIB: u64 = 32;
/// The controller's first launch waits for its feeds.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Opens a path or a URL. Reading it blocks. Errors leave out the location, since a URL may hold a secret.
pub fn open(location: &str, timeout: Duration) -> anyhow::Result<Box<dyn Read>> {
    let is_url = ["http://", "https://"].iter().any(|scheme| location.starts_with(scheme));
    Ok(if is_url {
        Box::new(download(location, timeout).context("cannot download it")?)
    } else {
        Box::new(File::open(location).context("cannot open it")?)
    })
}

/// Reads the whole of a small feed.
pub fn read(location: &str) -> anyhow::Result<String> {
    let input = open(location, TIMEOUT)?;
    let mut limited = input.take((MAX_MIB << 20) + 1);
    let mut text = String::new();
    let outcome = DecodeReaderBytes::new(&mut limited).read_to_string(&mut text);
    ensure!(limited.limit() > 0, "it is over {MAX_MIB} MiB");
    outcome.context("cannot read it")?;
    Ok(text)
}

#[expect(deprecated, reason = "the other clients use ring, and a second provider would add to the binary")]
fn download(url: &str, timeout: Duration) -> Result<impl Read + use<>, ureq::Error> {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
        .build();
    let agent = ureq::Agent::config_builder().tls_config(tls).timeout_global(Some(timeout)).build().new_agent();
    Ok(agent.get(url).call()?.into_body().into_reader())
}
