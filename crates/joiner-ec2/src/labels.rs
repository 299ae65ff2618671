//! The labels that an instance type gives its node. `capacity` puts them in the catalogue, and `fleet` picks each
//! type's image by them.

use joiner_api::nodeclass::Family;
use joiner_api::{Labels, keys};

use crate::TypeFacts;
use crate::family::windows_build;

fn kebab(text: &str) -> String {
    text.to_lowercase().replace(' ', "-")
}

/// `c7i-flex` is category c, generation 7; `u-6tb1` is u, 1.
fn category_and_generation(family: &str) -> Option<(&str, &str)> {
    let (category, rest) = family.split_at(family.find(|c: char| !c.is_ascii_alphabetic())?);
    let rest = rest.strip_prefix('-').and_then(|rest| rest.split_once("tb")).map_or(rest, |(_, after)| after);
    let generation = rest.split(|c: char| !c.is_ascii_digit()).next().filter(|digits| !digits.is_empty())?;
    Some((category, generation))
}

pub fn labels(facts: &TypeFacts, image_family: Family, region: &str) -> Labels {
    let (family, size) = facts.name.split_once('.').unwrap_or((&facts.name, ""));
    let mut aws: Vec<(&str, String)> = vec![
        ("family", family.into()),
        ("size", size.into()),
        ("capability-flex", family.contains("-flex").to_string()),
        ("cpu", facts.cpus.to_string()),
        ("memory", facts.mib.to_string()),
        ("cpu-manufacturer", kebab(&facts.maker)),
        ("cpu-sustained-clock-speed-mhz", facts.mhz.to_string()),
        ("hypervisor", facts.hypervisor.clone()),
        ("encryption-in-transit-supported", facts.encrypts.to_string()),
    ];
    if let Some((category, generation)) = category_and_generation(family) {
        aws.push(("category", category.into()));
        aws.push(("generation", generation.into()));
    }
    let local_nvme = if facts.nvme > 0 { facts.disk_gb } else { 0 };
    let amounts = [("local-nvme", local_nvme), ("ebs-bandwidth", facts.ebs_mbps), ("network-bandwidth", facts.mbps)];
    aws.extend(amounts.into_iter().filter(|(_, amount)| *amount > 0).map(|(name, amount)| (name, amount.to_string())));
    if let [gpu] = &facts.gpus[..] {
        aws.extend([
            ("gpu-name", kebab(&gpu.name)),
            ("gpu-manufacturer", kebab(&gpu.maker)),
            ("gpu-count", gpu.count.to_string()),
            ("gpu-memory", gpu.mib.to_string()),
        ]);
    }
    if let [device] = &facts.accelerators[..] {
        aws.extend([
            ("accelerator-name", kebab(&device.name)),
            ("accelerator-manufacturer", kebab(&device.maker)),
            ("accelerator-count", device.count.to_string()),
        ]);
    }
    let common = [
        (keys::INSTANCE_TYPE, facts.name.as_str()),
        (keys::ARCH, if facts.arm { "arm64" } else { "amd64" }),
        (keys::OS, if image_family.is_windows() { "windows" } else { "linux" }),
        (keys::REGION, region),
    ];
    let aws = aws
        .into_iter()
        .filter(|(_, value)| keys::is_label_value(value))
        .map(|(name, value)| (format!("karpenter.k8s.aws/instance-{name}"), value));
    let common = common.into_iter().chain(windows_build(image_family).map(|build| (keys::WINDOWS_BUILD, build)));
    aws.chain(common.map(|(key, value)| (key.into(), value.into()))).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn odd_family_names_are_split() {
        let split = ["c7i-flex", "inf2", "u-6tb1", "u7i-12tb", "mac"].map(super::category_and_generation);
        assert_eq!(split, [Some(("c", "7")), Some(("inf", "2")), Some(("u", "1")), Some(("u", "7")), None]);
    }
}
