//! The EC2NodeClass resource.

mod kubelet;
mod kubelet_fields;
mod machine;
mod selectors;
mod status;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::kubelet::*;
pub use self::machine::*;
pub use self::selectors::*;
pub use self::status::*;
use crate::admission::Problem;
use crate::schema::{not_empty, rules};
use crate::{Labels, Meta, keys};

/// How to launch EC2 instances: image, network, identity, disks and kubelet settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ec2NodeClass {
    #[schemars(skip)]
    pub metadata: Meta,
    #[serde(default)]
    pub spec: ClassSpec,
    #[serde(default)]
    pub status: ClassStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = spec_rules()))]
pub struct ClassSpec {
    /// Subnets that match any term may be launched into.
    #[schemars(length(min = 1, max = 30), extend("x-kubernetes-validations" = subnet_rules()))]
    pub subnet_selector_terms: Vec<SubnetTerm>,
    /// Instances join every security group that matches a term.
    #[schemars(length(min = 1, max = 30), extend("x-kubernetes-validations" = group_rules()))]
    pub security_group_selector_terms: Vec<GroupTerm>,
    /// Of the images that match any term, the newest that suits the instance type is used.
    #[schemars(length(min = 1, max = 30), extend("x-kubernetes-validations" = image_rules()))]
    pub ami_selector_terms: Vec<ImageTerm>,
    /// Decides the form of the user data and the default disks. An alias implies it.
    pub ami_family: Option<Family>,
    /// Capacity reservations that may be launched into.
    #[schemars(length(max = 30), extend("x-kubernetes-validations" = reservation_rules()))]
    pub capacity_reservation_selector_terms: Option<Vec<ReservationTerm>>,
    pub placement_group_selector: Option<PlacementGroupSelector>,
    /// The nodes' IAM role. An instance profile is made for it.
    #[schemars(extend("x-kubernetes-validations" = not_empty()))]
    pub role: Option<String>,
    /// An existing instance profile, in place of `role`.
    #[schemars(extend("x-kubernetes-validations" = not_empty()))]
    pub instance_profile: Option<String>,
    /// Merged with the generated user data; for the Custom family, sent as it is.
    pub user_data: Option<String>,
    /// Tags for everything that is created in AWS.
    #[schemars(extend("x-kubernetes-validations" = tag_rules()))]
    pub tags: Option<Labels>,
    #[schemars(with = "Option<Kubelet>")]
    pub kubelet: Option<KubeletConfiguration>,
    /// Disks, in place of the family's defaults.
    #[schemars(length(max = 50), extend("x-kubernetes-validations" = rules(&[
        ("size(self.filter(m, has(m.rootVolume) && m.rootVolume)) < 2", "only one mapping can be the rootVolume"),
    ])))]
    pub block_device_mappings: Option<Vec<BlockDeviceMapping>>,
    /// RAID0 joins the instance's local disks and uses them for pod storage.
    #[schemars(extend("enum" = ["RAID0"]))]
    pub instance_store_policy: Option<String>,
    /// The instance's network interfaces, in place of the single default one.
    #[schemars(length(max = 150), extend("x-kubernetes-validations" = interface_rules()))]
    pub network_interfaces: Option<Vec<NetworkInterface>>,
    /// Whether instances get a public address. If left out, the subnet decides.
    #[serde(rename = "associatePublicIPAddress")]
    pub associate_public_ip_address: Option<bool>,
    /// How many address prefixes each interface gets at launch.
    #[schemars(range(min = 0))]
    pub ip_prefix_count: Option<i32>,
    /// Whether CloudWatch samples the instance every minute.
    pub detailed_monitoring: Option<bool>,
    #[serde(default)]
    #[schemars(extend("x-default" = MetadataOptions::default()))]
    pub metadata_options: MetadataOptions,
    pub connection_tracking: Option<ConnectionTracking>,
    pub cpu_options: Option<CpuOptions>,
    pub enclave_options: Option<EnclaveOptions>,
    /// Passed to CreateFleet as its Context.
    pub context: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Family {
    AL2,
    AL2023,
    Bottlerocket,
    Custom,
    Windows2019,
    Windows2022,
    Windows2025,
}

impl std::fmt::Display for Family {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Family {
    const ALIASED: [Family; 6] =
        [Self::AL2, Self::AL2023, Self::Bottlerocket, Self::Windows2019, Self::Windows2022, Self::Windows2025];

    /// As `amiFamily` spells it. Drift hashes depend on this text.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::AL2 => "AL2",
            Self::AL2023 => "AL2023",
            Self::Bottlerocket => "Bottlerocket",
            Self::Custom => "Custom",
            Self::Windows2019 => "Windows2019",
            Self::Windows2022 => "Windows2022",
            Self::Windows2025 => "Windows2025",
        }
    }

    fn alias(self) -> String {
        self.as_str().to_lowercase()
    }

    pub fn is_windows(self) -> bool {
        matches!(self, Self::Windows2019 | Self::Windows2022 | Self::Windows2025)
    }
}

const ONE_IDENTITY: &str = "set exactly one of role and instanceProfile";
const NEEDS_FAMILY: &str = "set amiFamily, or select the image by an alias such as al2023@latest";
const RESERVED_TAGS: [&str; 5] = ["", "eks:eks-cluster-name", keys::POOL, "karpenter.sh/nodeclaim", keys::CLASS];
const CLUSTER_TAG_PREFIX: &str = "kubernetes.io/cluster";

fn spec_rules() -> Value {
    let mut all = vec![
        json!({"rule": "has(self.role) != has(self.instanceProfile)", "message": ONE_IDENTITY}),
        json!({"rule": "has(self.amiFamily) || self.amiSelectorTerms.exists(t, has(t.alias))", "message": NEEDS_FAMILY}),
    ];
    all.extend(Family::ALIASED.map(|family| {
        let aliased =
            format!("self.amiSelectorTerms.exists(t, has(t.alias) && t.alias.startsWith('{}@'))", family.alias());
        json!({
            "rule": format!("!has(self.amiFamily) || self.amiFamily in ['{family}', 'Custom'] || !{aliased}"),
            "message": format!("with the alias {}, amiFamily can only be {family} or Custom", family.alias()),
        })
    }));
    all.into()
}

fn tag_rules() -> Value {
    let rule = format!("self.all(k, !(k in {}) && !k.startsWith('{CLUSTER_TAG_PREFIX}'))", json!(RESERVED_TAGS));
    rules(&[(&rule, "tag keys cannot be empty, nor be those that name the cluster, NodePool, NodeClaim or class")])
}

impl Ec2NodeClass {
    /// Stands in for a class that is not at hand: the latest AL2023, with nothing set that need not be.
    pub fn plain(name: &str) -> Self {
        let spec = ClassSpec {
            role: Some("nodes".into()),
            ami_selector_terms: vec![ImageTerm { alias: Some("al2023@latest".into()), ..ImageTerm::default() }],
            subnet_selector_terms: vec![SubnetTerm { id: Some("subnet-any".into()), tags: None }],
            security_group_selector_terms: vec![GroupTerm { id: Some("sg-any".into()), ..GroupTerm::default() }],
            ..ClassSpec::default()
        };
        Self { metadata: Meta { name: name.into(), ..Meta::default() }, spec, status: ClassStatus::default() }
    }
}

impl ClassSpec {
    /// The family and version that an alias term names.
    pub fn alias(&self) -> Option<(Family, &str)> {
        let (name, version) = self.ami_selector_terms.iter().find_map(|term| term.alias.as_deref())?.split_once('@')?;
        Some((Family::ALIASED.into_iter().find(|family| family.alias() == name)?, version))
    }

    pub fn family(&self) -> Family {
        self.ami_family.or(self.alias().map(|(family, _)| family)).unwrap_or(Family::Custom)
    }

    /// The kubelet's settings that every family can apply.
    pub fn common_kubelet(&self) -> Kubelet {
        self.kubelet.as_ref().map(KubeletConfiguration::common).unwrap_or_default()
    }

    pub fn has_enclaves(&self) -> bool {
        self.enclave_options.as_ref().is_some_and(|options| options.enabled)
    }

    /// Those that it lists in place of the single default one.
    pub fn interfaces(&self) -> &[NetworkInterface] {
        self.network_interfaces.as_deref().unwrap_or_default()
    }

    pub fn reserved_tag(&self) -> Option<&str> {
        let mut keys = self.tags.iter().flat_map(|tags| tags.keys().map(String::as_str));
        keys.find(|key| RESERVED_TAGS.contains(key) || key.starts_with(CLUSTER_TAG_PREFIX))
    }

    /// The cross-field mistakes that matter without an API server.
    pub fn problems(&self) -> Vec<Problem> {
        let mut found = Vec::new();
        if self.role.is_some() == self.instance_profile.is_some() {
            found.push(Problem::new("spec.role", ONE_IDENTITY));
        }
        if self.ami_family.is_none() && self.alias().is_none() {
            found.push(Problem::new("spec.amiSelectorTerms", NEEDS_FAMILY));
        }
        found.extend(
            self.reserved_tag().map(|key| Problem::new("spec.tags", format!("the tag {key:?} is reserved; remove it"))),
        );
        found.extend(self.kubelet.iter().flat_map(KubeletConfiguration::problems));
        found
    }
}
