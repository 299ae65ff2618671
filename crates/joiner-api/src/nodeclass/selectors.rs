//! Terms that select existing AWS resources. The parts of one term must all match.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Labels;
use crate::schema::rules;

/// Tags that the resource must have. The value `*` stands for any.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend(
    "maxProperties" = 20,
    "x-kubernetes-validations" = rules(&[("!self.exists(k, k == '' || self[k] == '')", "tag keys and values cannot be empty")]),
))]
pub struct TagSelector(pub Labels);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SubnetTerm {
    pub tags: Option<TagSelector>,
    #[schemars(regex(pattern = "subnet-[0-9a-z]+"))]
    pub id: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GroupTerm {
    pub tags: Option<TagSelector>,
    #[schemars(regex(pattern = "sg-[0-9a-z]+"))]
    pub id: Option<String>,
    pub name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImageTerm {
    /// One of the images that EKS publishes, as family@version: al2023@latest, bottlerocket@v1.46.0.
    #[schemars(length(max = 30), extend("x-kubernetes-validations" = rules(&[
        (
            "self.matches('^(al2|al2023|bottlerocket|windows20(19|22|25))@.+$')",
            "write family@version, with one of al2, al2023, bottlerocket, windows2019, windows2022 and windows2025",
        ),
        ("!self.startsWith('windows') || self.matches('^[^@]+@latest(@|$)')", "Windows has only the version latest"),
    ])))]
    pub alias: Option<String>,
    pub tags: Option<TagSelector>,
    #[schemars(regex(pattern = "ami-[0-9a-z]+"))]
    pub id: Option<String>,
    /// The image's name, in which `*` matches anything.
    pub name: Option<String>,
    /// An account id, `self` or `amazon`.
    pub owner: Option<String>,
    /// The name or ARN of a parameter that holds an image id.
    pub ssm_parameter: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReservationTerm {
    pub tags: Option<TagSelector>,
    #[schemars(regex(pattern = "^cr-[0-9a-z]+$"))]
    pub id: Option<String>,
    #[serde(rename = "ownerID")]
    #[schemars(regex(pattern = "^[0-9]{12}$"))]
    pub owner_id: Option<String>,
    #[schemars(extend("enum" = ["open", "targeted"]))]
    pub instance_match_criteria: Option<String>,
}

/// The placement group to launch into.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rules(&[("has(self.id) != has(self.name)", "set exactly one of name and id")])))]
pub struct PlacementGroupSelector {
    #[schemars(length(min = 1))]
    pub name: Option<String>,
    #[schemars(regex(pattern = "^pg-[0-9a-z]+$"))]
    pub id: Option<String>,
}

// Stored objects may mix clean terms with overloaded ones, so the exclusions below ask only for one clean term.

pub(super) fn subnet_rules() -> Value {
    rules(&[
        ("self.all(t, has(t.id) || has(t.tags))", "each term needs tags or an id"),
        ("self.exists(t, !has(t.id) || !has(t.tags))", "a term with an id takes no tags"),
    ])
}

pub(super) fn group_rules() -> Value {
    rules(&[
        ("self.all(t, has(t.id) || has(t.name) || has(t.tags))", "each term needs tags, an id or a name"),
        ("self.exists(t, !has(t.id) || !(has(t.name) || has(t.tags)))", "a term with an id takes nothing else"),
        ("self.exists(t, !has(t.name) || !(has(t.id) || has(t.tags)))", "a term with a name takes nothing else"),
    ])
}

pub(super) fn image_rules() -> Value {
    rules(&[
        (
            "self.all(t, has(t.alias) || has(t.id) || has(t.name) || has(t.ssmParameter) || has(t.tags))",
            "each term needs an alias, an id, a name, an ssmParameter or tags",
        ),
        (
            "self.all(t, !(has(t.alias) || has(t.id)) || !(has(t.name) || has(t.owner) || has(t.tags)))",
            "a term with an alias or an id takes no name, owner or tags",
        ),
        ("self.all(t, !has(t.alias) || !has(t.id) && size(self) == 1)", "an alias must stand alone, in the only term"),
    ])
}

pub(super) fn reservation_rules() -> Value {
    rules(&[
        (
            "self.all(t, has(t.id) || has(t.instanceMatchCriteria) || has(t.tags))",
            "each term needs tags, an id or instanceMatchCriteria",
        ),
        (
            "self.exists(t, !has(t.id) || !(has(t.instanceMatchCriteria) || has(t.ownerID) || has(t.tags)))",
            "give at least one term; a term with an id takes nothing else",
        ),
    ])
}
