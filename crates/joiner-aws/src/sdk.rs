//! The [`Aws`] trait on the official SDK, kept within EC2's request limits.

use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region};
use aws_sdk_ec2::primitives::DateTime;
use aws_sdk_ec2::types as ec2;
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use joiner_api::{Labels, Time};
use joiner_ec2::TypeFacts;
use joiner_ec2::api::*;
use joiner_runtime::Pacer;

use crate::convert::{choice, failed, instance_facts, text, time, type_facts};
use crate::launching::{fleet_request, tag_specifications, tags, template_data};

pub struct Sdk {
    pub region: String,
    ec2: aws_sdk_ec2::Client,
    /// For requests whose outcome must be known try by try.
    ec2_once: aws_sdk_ec2::Client,
    eks: aws_sdk_eks::Client,
    iam: aws_sdk_iam::Client,
    pricing: aws_sdk_pricing::Client,
    ssm: aws_sdk_ssm::Client,
    // A little under what EC2 grants a new account for each action.
    fleets: Pacer,
    new_templates: Pacer,
    old_templates: Pacer,
    dry_runs: Pacer,
    reads: Pacer,
    terminations: Pacer,
    taggings: Pacer,
}

impl Sdk {
    pub async fn load() -> anyhow::Result<Self> {
        let http = aws_smithy_http_client::Builder::new().build_with_connector_fn(|settings, components| {
            let mut connector =
                aws_smithy_http_client::ConnectorBuilder::default().tls_provider(Provider::Rustls(CryptoMode::Ring));
            connector.set_connector_settings(settings.cloned());
            connector.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
            connector.proxy_config(aws_smithy_http_client::proxy::ProxyConfig::from_env()).build()
        });
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(Duration::from_secs(5))
            .operation_attempt_timeout(Duration::from_secs(90))
            .build();
        let config =
            aws_config::defaults(BehaviorVersion::latest()).http_client(http).timeout_config(timeouts).load().await;
        let region = config.region().context("the AWS region is unknown; set AWS_REGION")?.to_string();
        let pricing_regions = [("ap-", "ap-south-1"), ("cn-", "cn-northwest-1"), ("eu-", "eu-central-1")];
        let pricing_region = pricing_regions
            .into_iter()
            .find(|(prefix, _)| region.starts_with(prefix))
            .map_or("us-east-1", |(_, name)| name);
        Ok(Self {
            region,
            ec2: aws_sdk_ec2::Client::new(&config),
            ec2_once: aws_sdk_ec2::Client::new(&config.to_builder().retry_config(RetryConfig::disabled()).build()),
            eks: aws_sdk_eks::Client::new(&config),
            iam: aws_sdk_iam::Client::new(&config),
            pricing: aws_sdk_pricing::Client::new(&config.to_builder().region(Region::new(pricing_region)).build()),
            ssm: aws_sdk_ssm::Client::new(&config),
            fleets: Pacer::new(45, 5),
            new_templates: Pacer::new(45, 5),
            old_templates: Pacer::new(45, 5),
            dry_runs: Pacer::new(4, 2),
            reads: Pacer::new(50, 10),
            terminations: Pacer::new(50, 5),
            taggings: Pacer::new(50, 5),
        })
    }
}

fn filters(filters: &[Filter]) -> Option<Vec<ec2::Filter>> {
    let filter = |(name, values): &Filter| ec2::Filter::builder().name(name).set_values(Some(values.clone())).build();
    (!filters.is_empty()).then(|| filters.iter().map(filter).collect())
}

fn profile(profile: &aws_sdk_iam::types::InstanceProfile) -> Profile {
    Profile {
        name: profile.instance_profile_name().into(),
        roles: profile.roles().iter().map(|role| role.role_name().into()).collect(),
    }
}

/// Sends a request page by page, and collects what the closure makes of each.
macro_rules! all_pages {
    ($action:literal, $request:expr, |$page:ident| $items:expr) => {{
        let (mut pages, mut found) = ($request.into_paginator().send(), Vec::new());
        while let Some($page) = pages.try_next().await.map_err(failed($action))? {
            found.extend($items);
        }
        Ok(found)
    }};
}

#[async_trait]
impl Aws for Sdk {
    async fn instance_types(&self) -> AwsResult<Vec<TypeFacts>> {
        let request = self
            .ec2
            .describe_instance_types()
            .max_results(100)
            .set_filters(filters(&[("supported-virtualization-type".into(), vec!["hvm".into()])]));
        all_pages!("DescribeInstanceTypes", request, |page| page.instance_types().iter().filter_map(type_facts))
    }

    async fn offerings(&self) -> AwsResult<Vec<(String, String)>> {
        let request = self
            .ec2
            .describe_instance_type_offerings()
            .max_results(1000)
            .location_type(ec2::LocationType::AvailabilityZone);
        let pair = |offering: &ec2::InstanceTypeOffering| {
            Some((offering.instance_type()?.as_str().to_owned(), offering.location()?.to_owned()))
        };
        all_pages!("DescribeInstanceTypeOfferings", request, |page| page
            .instance_type_offerings()
            .iter()
            .filter_map(pair))
    }

    async fn products(&self, attributes: &[(&str, &str)]) -> AwsResult<Vec<String>> {
        use aws_sdk_pricing::types::{Filter, FilterType};
        let terms = attributes.iter().filter_map(|(field, value)| {
            Filter::builder().r#type(FilterType::TermMatch).field(*field).value(*value).build().ok()
        });
        let request =
            self.pricing.get_products().service_code("AmazonEC2").max_results(100).set_filters(Some(terms.collect()));
        all_pages!("GetProducts", request, |page| page.price_list.unwrap_or_default())
    }

    async fn spot_prices(&self) -> AwsResult<Vec<(String, String, f64)>> {
        let request =
            self.ec2.describe_spot_price_history().max_results(1000).start_time(DateTime::from_millis(Time::now().0));
        let request = request.product_descriptions("Linux/UNIX").product_descriptions("Linux/UNIX (Amazon VPC)");
        let row = |row: &ec2::SpotPrice| {
            Some((
                row.instance_type()?.as_str().to_owned(),
                row.availability_zone()?.to_owned(),
                row.spot_price()?.parse().ok()?,
            ))
        };
        all_pages!("DescribeSpotPriceHistory", request, |page| page.spot_price_history().iter().filter_map(row))
    }

    async fn subnets(&self, tests: &[Filter]) -> AwsResult<Vec<Subnet>> {
        let subnet = |subnet: &ec2::Subnet| Subnet {
            id: text(subnet.subnet_id()),
            zone: text(subnet.availability_zone()),
            zone_id: text(subnet.availability_zone_id()),
            free_addresses: subnet.available_ip_address_count().unwrap_or(0).into(),
        };
        all_pages!(
            "DescribeSubnets",
            self.ec2.describe_subnets().max_results(500).set_filters(filters(tests)),
            |page| page.subnets().iter().map(subnet)
        )
    }

    async fn security_groups(&self, tests: &[Filter]) -> AwsResult<Vec<(String, String)>> {
        let request = self.ec2.describe_security_groups().max_results(500).set_filters(filters(tests));
        all_pages!("DescribeSecurityGroups", request, |page| page
            .security_groups()
            .iter()
            .map(|group| (text(group.group_id()), text(group.group_name()))))
    }

    async fn images(&self, tests: &[Filter], owners: &[String]) -> AwsResult<Vec<Image>> {
        let request = self.ec2.describe_images().max_results(1000).include_deprecated(true).set_filters(filters(tests));
        let image = |image: &ec2::Image| Image {
            id: text(image.image_id()),
            name: text(image.name()),
            architecture: text(image.architecture().map(|name| name.as_str())),
            created: image.creation_date().and_then(Time::parse).unwrap_or_default(),
            deprecated: image.deprecation_time().and_then(Time::parse),
        };
        all_pages!("DescribeImages", request.set_owners((!owners.is_empty()).then(|| owners.to_vec())), |page| page
            .images()
            .iter()
            .map(image))
    }

    async fn parameter(&self, name: &str) -> AwsResult<String> {
        let reply = self.ssm.get_parameter().name(name).send().await.map_err(failed("GetParameter"))?;
        Ok(text(reply.parameter().and_then(|parameter| parameter.value())))
    }

    async fn cluster(&self, name: &str) -> AwsResult<ClusterFacts> {
        let reply = self.eks.describe_cluster().name(name).send().await.map_err(failed("DescribeCluster"))?;
        Ok(reply.cluster().map_or_else(ClusterFacts::default, |cluster| ClusterFacts {
            endpoint: text(cluster.endpoint()),
            version: text(cluster.version()),
            service_cidr: text(
                cluster
                    .kubernetes_network_config()
                    .and_then(|network| network.service_ipv4_cidr().or(network.service_ipv6_cidr())),
            ),
        }))
    }

    async fn profile(&self, name: &str) -> AwsResult<Profile> {
        let reply = self
            .iam
            .get_instance_profile()
            .instance_profile_name(name)
            .send()
            .await
            .map_err(failed("GetInstanceProfile"))?;
        Ok(reply.instance_profile().map_or(Profile { name: name.into(), roles: Vec::new() }, profile))
    }

    async fn profiles(&self, path: &str) -> AwsResult<Vec<Profile>> {
        all_pages!("ListInstanceProfiles", self.iam.list_instance_profiles().path_prefix(path), |page| page
            .instance_profiles()
            .iter()
            .map(profile))
    }

    async fn create_profile(&self, name: &str, path: &str, labels: &Labels) -> AwsResult<()> {
        let tags = labels
            .iter()
            .filter_map(|(key, value)| aws_sdk_iam::types::Tag::builder().key(key).value(value).build().ok());
        let request =
            self.iam.create_instance_profile().instance_profile_name(name).path(path).set_tags(Some(tags.collect()));
        request.send().await.map(drop).map_err(failed("CreateInstanceProfile"))
    }

    async fn add_role(&self, profile: &str, role: &str) -> AwsResult<()> {
        let request = self.iam.add_role_to_instance_profile().instance_profile_name(profile).role_name(role);
        request.send().await.map(drop).map_err(failed("AddRoleToInstanceProfile"))
    }

    async fn remove_role(&self, profile: &str, role: &str) -> AwsResult<()> {
        let request = self.iam.remove_role_from_instance_profile().instance_profile_name(profile).role_name(role);
        request.send().await.map(drop).map_err(failed("RemoveRoleFromInstanceProfile"))
    }

    async fn delete_profile(&self, name: &str) -> AwsResult<()> {
        self.iam
            .delete_instance_profile()
            .instance_profile_name(name)
            .send()
            .await
            .map(drop)
            .map_err(failed("DeleteInstanceProfile"))
    }

    async fn templates(&self, tests: &[Filter]) -> AwsResult<Vec<(String, Time)>> {
        let request = self.ec2.describe_launch_templates().max_results(200).set_filters(filters(tests));
        let pair = |template: &ec2::LaunchTemplate| {
            (text(template.launch_template_name()), time(template.create_time()).unwrap_or_default())
        };
        all_pages!("DescribeLaunchTemplates", request, |page| page.launch_templates().iter().map(pair))
    }

    async fn create_template(&self, template: &LaunchTemplate) -> AwsResult<()> {
        self.new_templates.wait().await;
        let request = self
            .ec2
            .create_launch_template()
            .launch_template_name(&template.name)
            .launch_template_data(template_data(template));
        request
            .set_tag_specifications(tag_specifications(&["launch-template"], &template.tags))
            .send()
            .await
            .map(drop)
            .map_err(failed("CreateLaunchTemplate"))
    }

    async fn delete_template(&self, name: &str) -> AwsResult<()> {
        self.old_templates.wait().await;
        self.ec2
            .delete_launch_template()
            .launch_template_name(name)
            .send()
            .await
            .map(drop)
            .map_err(failed("DeleteLaunchTemplate"))
    }

    async fn create_fleet(&self, fleet: &Fleet) -> AwsResult<FleetReply> {
        self.fleets.wait().await;
        let reply = fleet_request(self.ec2_once.create_fleet(), fleet).send().await.map_err(failed("CreateFleet"))?;
        let launched = reply.instances().iter().flat_map(|group| {
            let unknown = || Override { instance_type: String::new(), subnet: String::new() };
            group
                .instance_ids()
                .iter()
                .map(move |id| (id.clone(), choice(group.launch_template_and_overrides()).unwrap_or_else(unknown)))
        });
        let errors = reply.errors().iter().map(|error| {
            (choice(error.launch_template_and_overrides()), text(error.error_code()), text(error.error_message()))
        });
        Ok(FleetReply { instances: launched.collect(), errors: errors.collect() })
    }

    async fn dry_run(&self, template: &str, choice: &Override, labels: &Labels) -> AwsResult<()> {
        self.dry_runs.wait().await;
        let request = self
            .ec2_once
            .run_instances()
            .dry_run(true)
            .min_count(1)
            .max_count(1)
            .instance_type(choice.instance_type.as_str().into());
        let request = request
            .launch_template(
                ec2::LaunchTemplateSpecification::builder().launch_template_name(template).version("$Latest").build(),
            )
            .network_interfaces(
                ec2::InstanceNetworkInterfaceSpecification::builder().device_index(0).subnet_id(&choice.subnet).build(),
            )
            .set_tag_specifications(tag_specifications(&["instance", "volume", "network-interface"], labels));
        match request.send().await.map_err(failed("RunInstances")) {
            Err(error) if error.code != "DryRunOperation" => Err(error),
            _ => Ok(()),
        }
    }

    async fn instances(&self, tests: &[Filter]) -> AwsResult<Vec<InstanceFacts>> {
        self.reads.wait().await;
        let request = self.ec2.describe_instances().max_results(1000).set_filters(filters(tests));
        all_pages!("DescribeInstances", request, |page| page
            .reservations()
            .iter()
            .flat_map(|each| each.instances())
            .map(instance_facts))
    }

    async fn terminate(&self, ids: &[String]) -> AwsResult<()> {
        self.terminations.wait().await;
        self.ec2
            .terminate_instances()
            .set_instance_ids(Some(ids.to_vec()))
            .send()
            .await
            .map(drop)
            .map_err(failed("TerminateInstances"))
    }

    async fn tag(&self, id: &str, labels: &Labels) -> AwsResult<()> {
        self.taggings.wait().await;
        self.ec2.create_tags().resources(id).set_tags(tags(labels)).send().await.map(drop).map_err(failed("CreateTags"))
    }
}
