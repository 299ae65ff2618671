//! The proxy variables, read as Go reads them. The SDK's own reader takes `*.amazonaws.com` in `NO_PROXY` for the name
//! of one host.

use anyhow::Context;
use aws_smithy_http_client::proxy::ProxyConfig;

fn variable(name: &str) -> Option<String> {
    [name.to_owned(), name.to_lowercase()]
        .iter()
        .find_map(|name| std::env::var(name).ok().filter(|text| !text.is_empty()))
}

fn proxy_url(name: &str) -> Option<String> {
    let text = variable(name).or_else(|| variable("ALL_PROXY"))?;
    Some(if text.contains("://") { text } else { format!("http://{text}") })
}

pub fn from_env() -> anyhow::Result<ProxyConfig> {
    let exempt = variable("NO_PROXY").unwrap_or_default();
    if !exempt.contains("*.") {
        return Ok(ProxyConfig::from_env());
    }
    // A configuration with its own exemptions has room for one proxy only. AWS's endpoints use HTTPS, so that one wins.
    let config = match (proxy_url("HTTPS_PROXY"), proxy_url("HTTP_PROXY")) {
        (Some(https), Some(http)) if https == http => ProxyConfig::all(https),
        (Some(https), _) => ProxyConfig::https(https),
        (None, Some(http)) => ProxyConfig::http(http),
        (None, None) => Ok(ProxyConfig::disabled()),
    };
    let config = config.context("HTTPS_PROXY or HTTP_PROXY cannot be used; write a URL such as http://proxy:3128")?;
    Ok(config.no_proxy(exempt.replace("*.", ".")))
}
