//! Reads a list of feature gates, as `--feature-gates` and a provider's own flag take one.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::boolean;
use super::unknown::is_misspelling;

/// The gates that are named.
#[derive(Clone, Debug)]
pub struct Gates(BTreeMap<String, bool>);

impl Gates {
    pub fn get(&self, name: &str) -> Option<bool> {
        self.0.get(name).copied()
    }

    /// Returns each unknown gate, with the known one of which it may be a misspelling.
    pub fn unknown<'a>(&'a self, known: &'a [&'a str]) -> impl Iterator<Item = (&'a str, Option<&'a str>)> {
        let unknown = self.0.keys().map(String::as_str).filter(|gate| !known.contains(gate));
        // A newer gate may well begin like a known one, as the TerminateFirst gates do.
        let is_meant = |gate: &str, name: &str| is_misspelling(gate, name) || name.starts_with(gate);
        unknown.map(move |gate| (gate, known.iter().copied().find(|name| is_meant(gate, name))))
    }

    pub fn report_unknown(&self, known: &[&str]) {
        for (gate, nearest) in self.unknown(known) {
            tracing::error!(gate, nearest, "this feature gate is unknown, and has no effect");
        }
    }
}

impl FromStr for Gates {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut named = BTreeMap::new();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (name, value) = entry.split_once('=').ok_or(format!("write {entry}=true or {entry}=false"))?;
            named.insert(name.trim().to_owned(), boolean(value.trim())?);
        }
        Ok(Self(named))
    }
}
