//! The releases of Karpenter whose defaults Joiner can follow.

use std::fmt;
use std::str::FromStr;

use crate::provider::ClassKind;

/// It decides what the two releases do differently with the same settings: how nodes are repaired, the drift hash of a
/// new class, and one label of a metric. All that 1.15 added works under either.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum KarpenterVersion {
    V1_14,
    #[default]
    V1_15,
}

impl fmt::Display for KarpenterVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V1_14 => "1.14",
            Self::V1_15 => "1.15",
        })
    }
}

impl FromStr for KarpenterVersion {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        [Self::V1_14, Self::V1_15].into_iter().find(|known| known.to_string() == text).ok_or("write 1.14 or 1.15")
    }
}

impl ClassKind {
    /// The release that a cluster has run, going by the hash versions on its classes, if they tell.
    pub fn karpenter_version<'a>(&self, hash_versions: impl IntoIterator<Item = &'a str>) -> Option<KarpenterVersion> {
        let number = |version: &str| version.strip_prefix('v')?.parse::<u32>().ok();
        let last_of_1_14 = number(self.hash_version).filter(|_| self.newer_hash_version.is_some())?;
        let release = |version| match number(version) {
            Some(number) if number <= last_of_1_14 => KarpenterVersion::V1_14,
            _ => KarpenterVersion::V1_15,
        };
        hash_versions.into_iter().map(release).max()
    }
}

#[cfg(test)]
mod tests {
    use super::KarpenterVersion::{V1_14, V1_15};
    use crate::aws::AWS;

    #[test]
    fn the_newest_hash_version_tells_the_release() {
        assert_eq!(AWS.class.karpenter_version([]), None);
        assert_eq!(AWS.class.karpenter_version(["v4", "v5"]), Some(V1_14));
        assert_eq!(AWS.class.karpenter_version(["v5", "v6"]), Some(V1_15));
        assert_eq!(AWS.class.karpenter_version(["v10"]), Some(V1_15));
        assert_eq!(AWS.class.karpenter_version(["joiner-v1"]), Some(V1_15));
    }
}
