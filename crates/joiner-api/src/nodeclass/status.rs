//! The status of an EC2NodeClass: the AWS resources that the terms in `selectors` resolved to.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Conditions, Labels, Time};

/// What the selectors currently resolve to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ClassStatus {
    /// Those with the most free addresses come first.
    pub subnets: Vec<SubnetStatus>,
    pub security_groups: Vec<GroupStatus>,
    /// An instance type uses the first image whose requirements it meets.
    pub amis: Vec<ImageStatus>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub capacity_reservations: Vec<ReservationStatus>,
    pub instance_profile: String,
    pub conditions: Conditions,
}

impl ClassStatus {
    /// The image for a machine with these labels.
    pub fn image_for(&self, labels: &Labels) -> Option<&ImageStatus> {
        let passes = |test: &ImageRequirement| match (test.operator.as_str(), labels.get(&test.key)) {
            ("In", value) => value.is_some_and(|value| test.values.contains(value)),
            ("Exists", value) => value.is_some(),
            (_, value) => value.is_none(),
        };
        self.amis.iter().find(|image| image.requirements.iter().all(passes))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SubnetStatus {
    pub id: String,
    pub zone: String,
    #[serde(rename = "zoneID", default)]
    pub zone_id: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GroupStatus {
    pub id: String,
    #[serde(default)]
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ImageStatus {
    pub id: String,
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub deprecated: bool,
    pub requirements: Vec<ImageRequirement>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct ImageRequirement {
    pub key: String,
    pub operator: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub values: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReservationStatus {
    #[schemars(regex(pattern = "^cr-[0-9a-z]+$"))]
    pub id: String,
    pub availability_zone: String,
    pub instance_type: String,
    #[serde(rename = "ownerID")]
    #[schemars(regex(pattern = "^[0-9]{12}$"))]
    pub owner_id: String,
    #[schemars(extend("enum" = ["open", "targeted"]))]
    pub instance_match_criteria: String,
    pub end_time: Option<Time>,
    #[schemars(extend("enum" = ["default", "capacity-block"], "x-default" = "default"))]
    pub reservation_type: Option<String>,
    pub interruptible: Option<bool>,
    #[schemars(extend("enum" = ["active", "expiring"], "x-default" = "active"))]
    pub state: Option<String>,
}

impl ReservationStatus {
    /// Whether EC2 is about to take its instances back.
    pub fn is_expiring(&self) -> bool {
        self.state.as_deref() == Some("expiring")
    }
}
