//! How the image families differ: where their images are published, which `images` asks, and their default disks, which
//! `templates` and `capacity` ask.

use joiner_api::nodeclass::{BlockDevice, BlockDeviceMapping, ClassSpec, Family};

/// What hardware an image is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    Standard,
    Nvidia,
    Neuron,
    /// A Windows image, with its build number.
    Windows(&'static str),
    /// The image was not found by an alias, so its hardware is unknown.
    Unknown,
}

pub fn windows_build(family: Family) -> Option<&'static str> {
    match family {
        Family::Windows2019 => Some("10.0.17763"),
        Family::Windows2022 => Some("10.0.20348"),
        Family::Windows2025 => Some("10.0.26100"),
        _ => None,
    }
}

/// Why the family has no images for this `major.minor` version.
pub fn unpublished(family: Family, kubernetes: &str) -> Option<String> {
    let minor: u32 = kubernetes.split('.').nth(1)?.parse().ok()?;
    match family {
        Family::AL2 if minor > 32 => {
            Some(format!("AL2 has no images for Kubernetes {kubernetes}; use the alias al2023 or bottlerocket"))
        }
        Family::Windows2025 if minor < 35 => {
            Some(format!("Windows 2025 has no images for Kubernetes {kubernetes}; use the alias windows2022"))
        }
        _ => None,
    }
}

/// The SSM parameters that hold an alias's images. One may be listed for two variants.
pub fn parameters(family: Family, version: &str, kubernetes: &str) -> Vec<(String, Variant)> {
    use Variant::{Neuron, Nvidia, Standard};
    let eks = |folder: &str, image: &str| {
        let release = if version == "latest" {
            "recommended".into()
        } else {
            format!("amazon-eks-{image}-{kubernetes}-{version}")
        };
        format!("/aws/service/eks/optimized-ami/{kubernetes}/amazon-linux-{folder}/{release}/image_id")
    };
    let al2023 = |(architecture, name, variant): (&str, &str, Variant)| {
        (eks(&format!("2023/{architecture}/{name}"), &format!("node-al2023-{architecture}-{name}")), variant)
    };
    let bottlerocket = |(architecture, name, variant): (&str, &str, Variant)| {
        let flavour = if name == "nvidia" { "-nvidia" } else { "" };
        let version = version.trim_start_matches('v');
        (format!("/aws/service/bottlerocket/aws-k8s-{kubernetes}{flavour}/{architecture}/{version}/image_id"), variant)
    };
    let builds = [
        ("x86_64", "standard", Standard),
        ("x86_64", "nvidia", Nvidia),
        ("x86_64", "neuron", Neuron),
        ("arm64", "standard", Standard),
        ("arm64", "nvidia", Nvidia),
    ];
    match (family, windows_build(family)) {
        (Family::AL2023, _) => builds.map(al2023).into(),
        (Family::Bottlerocket, _) => builds.map(bottlerocket).into(),
        (Family::AL2, _) => vec![
            (eks("2", "node"), Standard),
            (eks("2-arm64", "arm64-node"), Standard),
            (eks("2-gpu", "gpu-node"), Nvidia),
            (eks("2-gpu", "gpu-node"), Neuron),
        ],
        (_, Some(build)) => {
            let year = family.as_str().trim_start_matches("Windows");
            let image = format!("Windows_Server-{year}-English-Core-EKS_Optimized-{kubernetes}");
            vec![(format!("/aws/service/ami-windows-latest/{image}/image_id"), Variant::Windows(build))]
        }
        _ => Vec::new(),
    }
}

/// Devices and their sizes. The last holds pod storage.
pub fn default_disks(family: Family) -> &'static [(&'static str, &'static str)] {
    match family {
        Family::AL2 | Family::AL2023 => &[("/dev/xvda", "20Gi")],
        Family::Bottlerocket => &[("/dev/xvda", "6Gi"), ("/dev/xvdb", "20Gi")],
        Family::Windows2019 | Family::Windows2022 | Family::Windows2025 => &[("/dev/sda1", "50Gi")],
        Family::Custom => &[],
    }
}

/// Returns the class's own disks, or else its family's.
pub fn disks(spec: &ClassSpec) -> Vec<BlockDeviceMapping> {
    let default = |(device, size): &(&str, &str)| {
        let volume_type = Some("gp3".into());
        let volume_size = Some(size.to_string());
        let ebs = BlockDevice { encrypted: Some(true), volume_type, volume_size, ..BlockDevice::default() };
        BlockDeviceMapping { device_name: Some(device.to_string()), ebs: Some(ebs), root_volume: false }
    };
    let own = spec.block_device_mappings.clone().filter(|own| !own.is_empty());
    own.unwrap_or_else(|| default_disks(spec.family()).iter().map(default).collect())
}
